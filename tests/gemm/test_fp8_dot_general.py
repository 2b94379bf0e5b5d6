"""`fp8_dot_general`, alone and in Flax's layers."""

import functools
import re

import jax
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import fp8_oracle as oracle
import jaxkern as jk
from fp8_trial import differentiated, exact
from gemm_trial import BF16, F16, F32, assert_close, error
from lowering import custom_calls, lower
from meshes import EXPLICIT, make_mesh, place
from quantized_oracle import normal

pytestmark = pytest.mark.host

MATMUL = (((1,), (0,)), ((), ()))


def dot(lhs, rhs, axes, fp8=True, **options):
    return jk.fp8_dot_general(lhs, rhs, (axes, ((), ())), **options)


def contraction(arrays, out_grad, axes):
    lhs, rhs = arrays["lhs"], arrays["rhs"]
    ends = range(-len(axes[0]), 0), range(len(axes[1]))
    x, weight = map(np.moveaxis, (lhs, rhs), axes, ends)
    K = int(np.prod(weight.shape[: len(axes[1])]))
    flat = {"x": x.astype(F32).reshape(-1, K), "weight": weight.astype(F32).reshape(K, -1)}
    out, grads = oracle.linear(flat, out_grad.reshape(len(flat["x"]), -1))
    shaped = grads["x"].reshape(x.shape), grads["weight"].reshape(weight.shape)
    return out.reshape(out_grad.shape), dict(
        zip(("lhs", "rhs"), map(np.moveaxis, shaped, ends, axes), strict=True)
    )


@pytest.mark.parametrize(
    ("left", "right", "axes"),
    [
        ((20, 3, 7, 50), (5, 7, 30, 20), ((2, 0), (1, 3))),
        ((140,), (140,), ((0,), (0,))),
        ((9,), (2, 70), ((), ())),
    ],
)
def test_any_contraction(left, right, axes):
    arrays = {"lhs": normal(left), "rhs": normal(right, seed=1)}
    actual = differentiated(dot, axes=axes)(arrays)
    assert actual[0].shape == np.tensordot(*arrays.values(), axes).shape
    assert_close(actual, exact(contraction, arrays, actual[0], axes=axes), F32, 1)


def test_dtypes():
    arrays = {"lhs": normal((9, 130), BF16), "rhs": normal((130, 8), BF16, 1)}
    out, grads = differentiated(dot, axes=MATMUL[0], preferred_element_type=F32)(arrays)
    assert [x.dtype for x in (out, *grads.values())] == [F32, BF16, BF16]
    assert error(out, exact(contraction, arrays, out, axes=MATMUL[0])[0]) < 1e-6
    for dtypes, result in [
        ((BF16, BF16, None), BF16),
        ((F16, F32, None), F32),
        ((F32, F32, F16), F16),
    ]:
        f = functools.partial(dot, axes=MATMUL[0], preferred_element_type=dtypes[2])
        assert (
            jax.eval_shape(f, normal((2, 2), dtypes[0]), normal((2, 2), dtypes[1])).dtype == result
        )


def test_flax_layers():
    x, options = normal((5, 4, 40)), {"dot_general": jk.fp8_dot_general}

    def of_nnx(module):
        return module(x), module.kernel[...]

    def of_linen(module):
        out, variables = module.init_with_output(jax.random.key(0), x)
        return out, variables["params"]["kernel"]

    @jax.jit
    def run():
        rngs = nnx.Rngs(0)
        return [
            of_nnx(nnx.Linear(40, 6, rngs=rngs, **options)),
            of_nnx(nnx.LinearGeneral((4, 40), (2, 3), axis=(1, 2), rngs=rngs, **options)),
            of_linen(linen.Dense(6, **options)),
            of_linen(linen.DenseGeneral((2, 3), axis=(1, 2), **options)),
        ]

    for out, kernel in jax.device_get(run()):
        (matrix,) = oracle.matrices(kernel.reshape(-1, 6), F32)
        assert error(out.reshape(-1, 6), oracle.times(x.reshape(-1, len(matrix)), matrix)) < 1e-6


@pytest.mark.parametrize(
    ("rhs", "axes", "specs", "asked", "result"),
    [
        ((4, 64, 8), ((1, 2), (0, 1)), (P("data", "model"), P("model")), None, P("data", None)),
        (
            (64, 2, 128),
            ((2,), (0,)),
            (P("data"), P(None, "model")),
            None,
            P("data", None, "model", None),
        ),
        ((4, 64, 8), ((1, 2), (0, 1)), (P(None, None, "model"), P()), P("data"), P("data", None)),
    ],
)
def test_explicit_sharding(rhs, axes, specs, asked, result):
    arrays, mesh = {"lhs": normal((256, 4, 64)), "rhs": normal(rhs, seed=1)}, make_mesh(EXPLICIT)
    split = dict(zip(arrays, place(mesh, arrays.values(), specs), strict=True))
    with jax.set_mesh(mesh):
        actual = differentiated(dot, axes=axes, out_sharding=asked)(split)
    assert actual[0].sharding.spec == result
    assert_close(actual, exact(contraction, arrays, actual[0], axes=axes), F32, 1)


def test_a_gpu_without_the_kernels_warns_or_raises(extension, monkeypatch):
    monkeypatch.setenv("JAXKERN_PORTABLE", "1")
    x, f = normal((4, 4)), functools.partial(dot, axes=MATMUL[0])
    with pytest.warns(jk.FallbackWarning, match="fp8_dot_general .*: the fp8 kernels need"):
        assert custom_calls(lower(f, x, x)) == []
    with jk.default_implementation("cuda"), pytest.raises(ValueError, match="Hopper"):
        lower(f, x, x)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([(((1,), (1,)), ((0,), (0,)))], ValueError, "no batch axes, but got [0] and [0]. Map it"),
        ([((1,), (0,))], TypeError, "Pass four sequences"),
        ([(((0,), (0,)), ((), ()))], ValueError, "equal sizes, but got [0] of (2, 3) and [0] of"),
        ([(((1, 1), (0, 0)), ((), ()))], ValueError, "must be distinct"),
        ([(((-1,), (0,)), ((), ()))], ValueError, "Count them from 0"),
        ([MATMUL, "high"], ValueError, "Pass precision=None"),
        ([MATMUL, None, np.float64], TypeError, "preferred_element_type is float64"),
    ],
)
def test_refusals(arguments, error, message):
    with jax.enable_x64(), pytest.raises(error, match=re.escape(message)):
        jk.fp8_dot_general(normal((2, 3)), normal((3, 4)), *arguments)
