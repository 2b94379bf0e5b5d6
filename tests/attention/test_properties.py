"""Seeded random shapes, dtypes and combinations of options, against the oracle."""

import jax.numpy as jnp
import numpy as np
import pytest

from attention_activations import KINDS
from attention_draws import draw
from attention_options import broadcast_shape
from attention_trial import check
from random_seeds import each_seed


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
