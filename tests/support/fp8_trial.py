"""Runs both passes of a layer in fp8, and judges them."""

import jax
import jax.numpy as jnp

import jaxkern as jk
import quantized_oracle
from gemm_trial import cotangent, error
from rounding import EXACT_ROUNDING

SWIGLU = {"activation": "silu", "gated": True}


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
