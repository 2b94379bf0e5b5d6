"""Seeded random shapes, dtypes and combinations of options, against the oracle."""

import jax.numpy as jnp
import numpy as np
import pytest

from attention_activations import KINDS, like_activations
from attention_options import BROADCASTS, OPTIONS, broadcast_shape, with_options
from attention_trial import EDGES, check, inputs
from random_seeds import each_seed


def draw(rng, dtype, widest=256, kind=None):
    """The arrays and the static options of one call."""
    T, S = (int(rng.choice([rng.choice(EDGES), rng.integers(1, 420)])) for _ in range(2))
    batch, K, group = (int(x) for x in rng.integers(1, 4, 3))
    D, E = (int(rng.choice([rng.choice([64, 128, 256]), rng.integers(1, 257)])) for _ in range(2))
    D, E = min(D, widest), min(E, widest)
    seed = int(rng.integers(2**32))
    arrays = inputs(T, S, K * group, K, D, D if rng.random() < 0.6 else E, (batch,), dtype, seed)
    if kind is not None:
        arrays = like_activations(arrays, kind, seed)
    share = rng.choice([0.1, 0.3, 0.6])
    arrays, options = with_options(arrays, [x for x in OPTIONS if rng.random() < share], seed)

    if rng.random() < 0.5:
        del arrays["residual_grad"]
    if "bias" in arrays:
        bias = rng.standard_normal(broadcast_shape(rng.choice(BROADCASTS), arrays))
        arrays["bias"] = bias.astype(dtype if rng.random() < 0.5 else np.float32)
    if "mask" in arrays:
        arrays["mask"] = rng.random(broadcast_shape(rng.choice(BROADCASTS), arrays)) < 0.8
    if "query_offset" in arrays and rng.random() < 0.5:
        options["query_offset"] = int(arrays.pop("query_offset")[0])
        options["is_causal"] = bool(rng.random() < 0.5)
    return arrays, options


@pytest.mark.usefixtures("kernel_path")
@each_seed(32, without_gpu=6)
def test_random_call(implementation, seed):
    dtype = (jnp.bfloat16, jnp.float16)[seed % 2]
    arrays, options = draw(np.random.default_rng(seed), dtype)
    check(arrays, implementation, **options)


@pytest.mark.usefixtures("kernel_path")
@each_seed(24, without_gpu=6)
def test_random_call_on_inputs_like_activations(implementation, seed):
    dtype, kind = (jnp.bfloat16, jnp.float16)[seed % 2], KINDS[seed % len(KINDS)]
    arrays, options = draw(np.random.default_rng([64, seed]), dtype, kind=kind)
    check(arrays, implementation, **options)


@pytest.mark.usefixtures("kernel_path")
@each_seed(8)
def test_random_call_with_a_bias_for_every_score(implementation, seed):
    # Hopper has kernels of its own for these, which the draws above seldom reach.
    rng, dtype = np.random.default_rng([16, seed]), (jnp.bfloat16, jnp.float16)[seed % 2]
    arrays, options = draw(rng, dtype, widest=128)
    shape = broadcast_shape(rng.choice(["BHTS", "1HTS", "B1TS", "11TS"]), arrays)
    check(arrays | {"bias": rng.standard_normal(shape).astype(dtype)}, implementation, **options)


@each_seed(6, without_gpu=2)
def test_random_float32_call(implementation, seed):
    arrays, options = draw(np.random.default_rng([32, seed]), np.float32)
    check(arrays, implementation, precision=(None, "highest")[seed % 2], **options)
