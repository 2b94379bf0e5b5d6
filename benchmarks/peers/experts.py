"""A mixture of experts as JAX programs write it: sort, gather, `ragged_dot`, and scatter back."""

import functools
import importlib.util
from collections.abc import Callable

import jax
import jax.numpy as jnp

RaggedDot = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def tokamax() -> dict[str, RaggedDot]:
    """Its two back ends for the GPU, if it is installed."""
    if not importlib.util.find_spec("tokamax"):
        return {}
    ragged_dot = importlib.import_module("tokamax").ragged_dot
    names = {"Tokamax Mosaic": "mosaic", "Tokamax Triton": "triton"}
    return {name: functools.partial(ragged_dot, implementation=x) for name, x in names.items()}


@jax.custom_vjp
def _permuted(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Its gradient is a gather too, where JAX's would be a slower scatter."""
    return rows[order]


_permuted.defvjp(
    lambda rows, order, inverse: (rows[order], inverse),
    lambda inverse, grad: (grad[inverse], None, None),
)


def swiglu_experts(
    ragged_dot: RaggedDot,
    x: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
    gate: jax.Array,
    up: jax.Array,
    down: jax.Array,
) -> jax.Array:
    order = jnp.argsort(experts.ravel())
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    sizes = jnp.bincount(experts.ravel(), length=len(gate)).astype(jnp.int32)
    rows = _permuted(jnp.repeat(x, experts.shape[1], 0), order, inverse)
    hidden = jax.nn.silu(ragged_dot(rows, gate, sizes)) * ragged_dot(rows, up, sizes)
    rows = _permuted(ragged_dot(hidden, down, sizes), inverse, order).reshape(*experts.shape, -1)
    return (weights[..., None] * rows).sum(1).astype(x.dtype)
