"""Runs both passes of a layer in fp8, and judges them."""

import jax
import jax.numpy as jnp
import numpy as np

import gemm_trial
import jaxkern as jk
import quantized_oracle
from gemm_trial import F32, cotangent, error
from rounding import EXACT_ROUNDING

SWIGLU = {"activation": "silu", "gated": True}


def layer(M, K, N, dtype=F32, seed=0):
    arrays = gemm_trial.ragged([M], K, N, dtype, bias=True, seed=seed)
    return {"x": arrays["lhs"], "weight": arrays["rhs"][0], "bias": arrays["bias"][0]}


def _is_quantized(x):
    return isinstance(x, jk.QuantizedWeight)


def differentiated(function, **options):
    """From the arrays to the result and the gradients. A quantized weight's is of its scales."""

    def run(arrays):
        out, pull_back = jax.vjp(lambda x: function(**x, fp8=True, **options), arrays)
        grads = pull_back(jnp.zeros_like(out) + cotangent(out))[0]
        grads = {name: x.scales if _is_quantized(x) else x for name, x in grads.items()}
        return out, {name: x for name, x in grads.items() if x.dtype != jax.dtypes.float0}

    return jax.jit(run, compiler_options=EXACT_ROUNDING)


def exact(oracle, arrays, out, **options):
    out, grads = oracle(arrays, cotangent(out), **options)
    for name, w in arrays.items():
        if _is_quantized(w):
            grads[name] = quantized_oracle.scales_grad(w, grads[name] * quantized_oracle.dense(w))
    return out, grads


def assert_rounds_alike(actual, expected, bound=0.005):
    """For chained products, where a last bit may change a code. Other scales would be 3% off."""
    actual, expected = ({"out": out} | grads for out, grads in (actual, expected))
    assert jax.tree.map(jnp.shape, actual) == jax.tree.map(jnp.shape, expected)
    errors = {name: error(x, expected[name].astype(float)) for name, x in actual.items()}
    assert all(x <= bound for x in errors.values()), errors


def assert_shows(bad, linear_passes, dtype=F32):
    """A number that is not finite reaches the results that share a scale with it, and no others."""

    def spoiled(name):
        arrays = layer(130, 130, 130, dtype)
        arrays[name][129, 3] = bad
        out, grads = linear_passes(arrays)
        return [~jnp.isfinite(x) for x in (out, grads["x"], grads["weight"])]

    rows, columns = np.indices((130, 130))
    np.testing.assert_array_equal(spoiled("x"), [rows == 129, rows < 0, rows == 3])
    np.testing.assert_array_equal(spoiled("weight"), [columns < 128, columns >= 128, rows < 0])
