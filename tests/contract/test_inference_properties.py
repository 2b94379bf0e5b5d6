"""Seeded random problems of decoding and of the int8 product, against the oracles."""

import functools

import jax
import numpy as np

import jaxkern as jk
from cache_trial import DTYPES, check_decode, normal
from gemm_oracle import ACTIVATIONS
from quantized_oracle import assert_linear, random_weight
from random_seeds import each_seed


@each_seed(12, without_gpu=8)
def test_random_decoding(implementation, seed):
    rng = np.random.default_rng(seed)
    batch, T, K, group = (int(x) for x in rng.integers(1, 6, 4))
    options = {
        "new_lengths": rng.integers(0, T + 1, batch).tolist(),
        "starts": rng.integers(0, 50, batch),
        "local_window_size": int(rng.integers(100)),
        "page_size": int(rng.integers(1, 40)),
        "softcap": 3.0,
        "alibi_slopes": rng.random(K * group, np.float32) / 8,
        "sinks": normal(rng, K * group, np.float32),
    }
    chosen = {name: x for name, x in options.items() if rng.random() < 0.5}
    sizes = {"T": T, "H": K * group, "K": K, "D": int(rng.integers(1, 257))}
    lengths = rng.integers(0, 250, batch).tolist()
    check_decode(implementation, lengths, dtype=DTYPES[seed % 3], **sizes, **chosen)


@each_seed(24, without_gpu=2)
def test_random_product(implementation, seed):
    rng = np.random.default_rng(seed)
    M, K, N, group_size = (int(2 ** rng.uniform(0, top)) for top in (8.5, 11, 10, 9))
    K, N, group_size = (-(-x // (y := int(rng.choice([1, 64])))) * y for x in (K, N, group_size))
    dtype, bias_dtype = DTYPES[seed % 3], (None, *DTYPES)[seed % 4]
    activation = str(rng.choice(list(ACTIVATIONS)))
    x, weight = normal(rng, (M, K), dtype), random_weight((K, N), group_size)
    bias = None if bias_dtype is None else normal(rng, N, bias_dtype)
    options = {"activation": activation, "precision": "highest", "implementation": implementation}
    actual = jax.jit(functools.partial(jk.inference.linear, **options))(x, weight, bias)
    assert_linear(actual, x, weight, bias, activation)
