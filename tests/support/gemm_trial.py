"""Draws grouped GEMMs and MLPs, runs both passes, and judges them."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import gemm_oracle
import jaxkern as jk
from jaxkern._ops.gemm import fused

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
_INTEGERS = ("experts", "group_sizes")


def normal(rng, shape, dtype, scale=1.0):
    return (scale * rng.standard_normal(shape, np.float32)).astype(dtype)


def like_activations(rng, shape, dtype):
    """With an offset that all tokens share, and a few channels that are far larger."""
    x = rng.standard_normal(shape, np.float32) + rng.standard_normal(shape[-1], np.float32) / 2
    x[..., 3::29] *= 8
    return (x / 2).astype(dtype)


def ragged(sizes, K, N, dtype, rest=0, bias=False, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "lhs": like_activations(rng, (sum(sizes) + rest, K), dtype),
        "rhs": normal(rng, (len(sizes), K, N), dtype, max(K, 1) ** -0.5),
        "group_sizes": np.array(sizes, np.int32),
    } | ({"bias": normal(rng, (len(sizes), N), F32)} if bias else {})


def experts(T, D, W, E, k, dtype, form="pair", bias=False, N=None, gain=1.0, seed=0):
    """`form` is "pair", "packed" or "ungated". Some experts are far more popular than others."""
    rng, N = np.random.default_rng(seed), D if N is None else N
    columns = (
        dict.fromkeys(("in", "up"), W) if form == "pair" else {"in": W * (1 + (form == "packed"))}
    )
    arrays = {
        "x": like_activations(rng, (T, D), dtype),
        "experts": rng.choice(E, (T, k), p=rng.dirichlet(np.ones(E))).astype(np.int32),
        "weights": rng.uniform(0.1, 1, (T, k)).astype(F32),
    }
    for part, (rows, width) in ({x: (D, n) for x, n in columns.items()} | {"out": (W, N)}).items():
        arrays[f"weight_{part}"] = normal(rng, (E, rows, width), dtype, gain * max(rows, 1) ** -0.5)
        if bias:
            arrays[f"bias_{part}"] = normal(rng, (E, width), dtype if part == "out" else F32)
    return arrays


def _layers(arrays):
    def first(kind):
        pair = arrays.get(f"{kind}_in"), arrays.get(f"{kind}_up")
        return pair[0] if pair[1] is None else pair

    return first("weight"), first("bias"), arrays["weight_out"], arrays.get("bias_out")


def moe_mlp(x, experts, weights, **arguments):
    """`jk.moe_mlp` by the names of `experts()`."""
    options = {k: y for k, y in arguments.items() if not k.startswith(("weight_", "bias_"))}
    return jk.moe_mlp(x, experts, weights, *_layers(arguments), **options)


def mlp(x, **arguments):
    options = {k: y for k, y in arguments.items() if not k.startswith(("weight_", "bias_"))}
    return jk.mlp(x, *_layers(arguments), **options)


def dense(T, D, W, dtype, *arguments, **options):
    arrays = experts(T, D, W, 1, 1, dtype, *arguments, **options)
    return {"x": arrays["x"]} | {k: y[0] for k, y in arrays.items() if "_" in k}


def at_any_size(function):
    """`linear` or `mlp` as it runs large products."""

    @functools.wraps(function)
    def run(*arguments, **options):
        with mock.patch.object(fused, "FEWEST_TILES", 0):
            return function(*arguments, **options)

    return run


def cotangent(like):
    return normal(np.random.default_rng(99), like.shape, like.dtype)


def both_passes(function, arrays, out_grad=None, **options):
    """The result, and each floating array's gradient."""
    floats = {name: x for name, x in arrays.items() if name not in _INTEGERS}
    integers = {name: x for name, x in arrays.items() if name in _INTEGERS}

    def run(floats, integers, out_grad):
        out, pull_back = jax.vjp(lambda x: function(**x, **integers, **options), floats)
        return out, pull_back(out_grad)[0]

    if out_grad is None:
        out_grad = cotangent(jax.eval_shape(lambda x: function(**x, **options), arrays))
    return jax.device_get(jax.jit(run)(floats, integers, out_grad))


def error(actual, exact):
    return np.linalg.norm(np.asarray(actual, float) - exact) / max(np.linalg.norm(exact), 1e-300)


def assert_close(actual, exact, dtype, roundings, tf32=False):
    """Each rounding to `dtype` is worth 0.3 epsilons, and they add as independent errors do."""
    (out, grads), (exact_out, exact_grads) = actual, exact
    assert grads.keys() == exact_grads.keys()
    unit = float(jnp.finfo(F16 if tf32 else dtype).eps)
    bound = 16 * unit if dtype == F32 and not tf32 else 0.5 * unit * roundings**0.5
    for name, x in (grads | {"out": out}).items():
        expected = (exact_grads | {"out": exact_out})[name]
        assert x.shape == expected.shape, name
        # A few elements may all round badly, or cancel.
        assert error(x, expected) <= bound * (1 if np.count_nonzero(expected) >= 64 else 8), name
        largest = np.max(abs(expected), initial=0)
        np.testing.assert_allclose(
            np.asarray(x, float), expected, 0, 8 * bound * largest, err_msg=name
        )


def check_ragged(arrays, implementation, precision="highest", **options):
    options |= {"precision": precision, "implementation": implementation}
    out, grads = both_passes(jk.ragged_dot, arrays, **options)
    dtype, exact = arrays["lhs"].dtype, gemm_oracle.ragged_dot(arrays, cotangent(out))
    assert {name: x.dtype for name, x in grads.items()} == {x: arrays[x].dtype for x in grads}
    tf32 = dtype == F32 and precision is None
    assert_close((out, grads), exact, dtype, 1 + 2 * tf32, tf32)
    return out, grads


def check_moe(arrays, implementation, precision="highest", **options):
    options = {"activation": "silu", "gated": _is_gated(arrays)} | options
    out, grads = both_passes(
        moe_mlp, arrays, precision=precision, implementation=implementation, **options
    )
    dtype, exact = arrays["x"].dtype, gemm_oracle.moe_mlp(arrays, cotangent(out), **options)
    assert out.dtype == dtype
    tf32 = dtype == F32 and precision is None
    assert_close((out, grads), exact, dtype, 4 + 4 * tf32, tf32)
    return out, grads


def check_mlp(function, arrays, implementation, **options):
    options = {"activation": "silu", "gated": _is_gated(arrays)} | options
    actual = both_passes(
        function, arrays, precision="highest", implementation=implementation, **options
    )
    routing = {
        "experts": np.zeros((len(arrays["x"]), 1)),
        "weights": np.ones((len(arrays["x"]), 1)),
    }
    stacked = {k: y if k == "x" else y[None] for k, y in arrays.items()}
    out, grads = gemm_oracle.moe_mlp(stacked | routing, cotangent(actual[0]), **options)
    exact = out, {name: grads[name].reshape(y.shape) for name, y in arrays.items()}
    assert_close(actual, exact, arrays["x"].dtype, 4)
    return actual


def _is_gated(arrays):
    return "weight_up" in arrays or arrays["weight_in"].shape[-1] != arrays["weight_out"].shape[-2]


def kept_for_backward(function, arrays, **options):
    """The sizes of what the backward pass keeps, but for the arguments' own."""
    floats = {name: x for name, x in arrays.items() if name not in _INTEGERS}
    kept = jax.eval_shape(
        lambda x: jax.vjp(lambda x: function(**arrays | x, **options), x)[1], floats
    )
    sizes = {x.size for x in arrays.values()}
    return sorted(x.size for x in jax.tree.leaves(kept) if x.size not in sizes)
