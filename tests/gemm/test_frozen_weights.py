"""Gradients through int8 weights: what they keep, what they multiply in, and their values."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
import quantized_oracle as oracle
from lowering import lower
from quantized_oracle import normal, random_weight

LAYERS, M, K = 4, 3, 128
BLOCKS = {
    "quantized_matmul": lambda x, w, **o: jk.quantized_matmul(x, w, **o),
    "linear": lambda x, w, **o: jk.inference.linear(x, w, x[0], activation="silu", **o),
    "norm_linear": lambda x, w, **o: jk.inference.norm_linear(x, None, None, w, **o)[0],
    "mlp": lambda x, w, **o: jk.inference.mlp(x, w, None, w, activation="gelu", **o),
}
every_block = pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)


def scanned(block, implementation):
    def run(x, stack):
        return jax.lax.scan(lambda x, w: (block(x, w, implementation=implementation), 0), x, stack)[
            0
        ]

    stack = jax.tree.map(lambda x: np.stack([x] * LAYERS), random_weight((K, K), 32))
    return run, normal((M, K), jnp.bfloat16), stack


@pytest.mark.host
@pytest.mark.parametrize("chosen", [None, "xla"])
@every_block
def test_the_backward_pass_keeps_no_copy_of_a_weight(block, chosen):
    run, x, stack = scanned(block, chosen)
    program = jax.make_jaxpr(lambda x, stack: jax.vjp(lambda x: run(x, stack), x)[1])(x, stack)
    kept = [x for x in program.jaxpr.outvars if x.aval.size >= LAYERS * K * K]
    assert kept
    assert all(x in program.jaxpr.invars for x in kept)


@pytest.mark.host
@every_block
def test_the_backward_pass_multiplies_in_the_dtype_of_x(block, extension):
    run, x, stack = scanned(block, None)
    text = lower(jax.grad(lambda x, stack: run(x, stack).sum()), x, stack)
    products = re.findall(r"dot_general .* : \((.*)\) ->", text)
    assert {dtype for x in products for dtype in re.findall(r"x(\w?f\d+)>", x)} == {"bf16"}


@pytest.mark.parametrize("reference", [False, True], ids=["paired", "xla"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("activation", ["identity", "relu"])
def test_every_gradient_matches_float64(activation, dtype, reference, implementation):
    options = {"activation": activation, "precision": "highest"}
    options["implementation"] = "xla" if reference else implementation
    x, w, bias = normal((64, 72), dtype), random_weight((72, 48), 32), normal(48, seed=2)
    out_grad = normal((64, 48), dtype, seed=3)

    def layer(x, scales, bias):
        weight = jk.QuantizedWeight(w.values, scales, group_size=32, dtype=w.dtype)
        return jk.inference.linear(x, weight, bias, **options)

    actual = jax.jit(lambda *xs: jax.vjp(layer, *xs)[1](out_grad))(x, w.scales, bias)
    x, dense, sums_grad = x.astype(float), oracle.dense(w), out_grad.astype(float)
    if activation == "relu":
        sums_grad *= x @ dense + bias > 0
    scales_grad = np.add.reduceat(x.T @ sums_grad * np.asarray(w.values), [0, 32, 64])
    expected = sums_grad @ dense.T, scales_grad, sums_grad.sum(0)
    for a, e in zip(actual, expected, strict=True):
        roundings = 1 if a.dtype.itemsize == 2 else 4
        bound = roundings * float(jnp.finfo(a.dtype).eps) * np.linalg.norm(e)
        assert np.linalg.norm(np.asarray(a, float) - e) <= bound
