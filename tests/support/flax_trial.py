"""Builds a module of Flax's or its namesake of ours, and runs either API in one way."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxkern as jk

BATCH, LENGTH, HEADS, WIDTH = 2, 6, 2, 32
KEY = jax.random.key(0, impl="threefry2x32")
X, MEMORY, OUT_GRAD = np.random.default_rng(0).normal(size=(3, BATCH, LENGTH, WIDTH)).astype("f4")
# Flax's masks are floats, and anything but 0 lets a key through.
CAUSAL_MASK = 0.5 * np.tri(LENGTH, dtype=np.float32)[None, None]
ATTENTION = "MultiHeadAttention"
FLAX = {"nnx": nnx, "linen": linen}

both = pytest.mark.parametrize("api", list(FLAX))
norms = pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
kinds = pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm", ATTENTION])


def libraries(api):
    """Ours, then Flax's."""
    return getattr(jk, api), FLAX[api]


def waves(key, shape, dtype):
    """An initializer that follows its key as a random one does, but compiles at once."""
    phase = (jax.random.key_data(key)[0] % 1000).astype(np.float32)
    steps = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) ** 2 % 97
    return (0.25 * jnp.sin(steps + phase)).astype(dtype)


def build(library, kind, *, rngs=None, wrap=lambda cls: cls, **settings):
    """A module whose parameters all differ, so that none can be mistaken or left out."""
    initializers = {
        "LayerNorm": ["scale_init", "bias_init"],
        "RMSNorm": ["scale_init"],
    }.get(kind, ["kernel_init", "bias_init"])
    defaults = dict.fromkeys(initializers, waves)
    if "Attention" in kind:
        defaults |= {"num_heads": HEADS, "decode": False}
    if library in libraries("nnx"):
        defaults["in_features" if kind == ATTENTION else "num_features"] = WIDTH
        defaults["rngs"] = nnx.Rngs(0) if rngs is None else rngs
    return wrap(getattr(library, kind))(**defaults | settings)


def parameters_of(module, *inputs):
    if isinstance(module, nnx.Module):
        return nnx.state(module, nnx.Param)
    keys = {"params": KEY, "dropout": KEY}
    return jax.jit(module.init)(keys, *inputs or [X]).get("params", {})


def apply(module, parameters, *inputs, **call):
    if isinstance(module, nnx.Module):
        graph, _, rest = nnx.split(module, nnx.Param, ...)
        return nnx.merge(graph, parameters, rest, copy=True)(*inputs, **call)
    return module.apply({"params": parameters}, *inputs, rngs={"dropout": KEY}, **call)


def with_gradients(function, *arguments):
    """The function's output, and its gradients for all arguments."""

    def run(*arguments):
        out, pullback = jax.vjp(function, *arguments)
        return out, pullback(np.resize(OUT_GRAD, out.shape).astype(out.dtype))

    return jax.jit(run)(*arguments)


def run(module, parameters, *inputs, **call):
    return with_gradients(lambda *xs: apply(module, *xs, **call), parameters, *inputs)


def _runs(tree):
    """The leaves as vectors. The key's bias, whose gradient is 0, joins the key's kernel."""
    runs = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = re.sub(r"(\['key'\]).*", r"\1", jax.tree_util.keystr(path))
        runs.setdefault(name, []).append(np.asarray(leaf).astype(np.complex128).ravel())
    return {name: np.concatenate(leaves) for name, leaves in runs.items()}


def assert_same_types(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)


def assert_identical(actual, expected):
    assert_same_types(actual, expected)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_close(actual, expected):
    """For float32: the relative L2 distance of every leaf is that of reordered sums."""
    assert_same_types(actual, expected)
    actual = _runs(actual)
    for name, e in _runs(expected).items():
        bound = 64 * np.finfo(np.float32).eps * np.linalg.norm(e)
        assert np.linalg.norm(actual[name] - e) <= bound, name


def assert_as_accurate(actual, flax_own, exact):
    """For 16 bits: every leaf is off by at most three times Flax's error, or by its rounding."""
    assert_same_types(actual, flax_own)
    epsilon = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(flax_own))
    actual, flax_own = _runs(actual), _runs(flax_own)
    for name, e in _runs(exact).items():
        bound = max(3 * np.linalg.norm(flax_own[name] - e), epsilon * np.linalg.norm(e))
        assert np.linalg.norm(actual[name] - e) <= bound, name
