"""Where queries and keys stand in scores of the shape `[..., H, T, S]`.

Query `i` stands at `p = i + query_offset`, for an int or an array of the batch's rank. Any int32 is
a valid offset, so `p` itself is never formed in 32 bits.
"""

from typing import Any

import jax
import jax.numpy as jnp

_INT32 = jnp.iinfo(jnp.int32)


def indices(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The query's index `i` and the key's index `j` of each score."""
    shape = (1,) * (scores.ndim - 2) + scores.shape[-2:]
    i, j = (jax.lax.broadcasted_iota(jnp.int32, shape, scores.ndim + dim) for dim in (-2, -1))
    return i, j


def distance(scores: jax.Array, query_offset: Any) -> jax.Array:
    """`abs(p - j)`, in the dtype of the scores."""
    i, j = indices(scores)
    offset = _per_entry(scores, query_offset)
    return abs((i - j).astype(scores.dtype) + offset.astype(scores.dtype))


def band(query_offset: jax.Array, left: Any, right: Any) -> tuple[Any, Any]:
    """The least and the greatest `j - i` with `p - left <= j <= p + right`, saturated to int32.

    A side is any int32, or None for no bound.
    """
    least, greatest = _INT32.min, _INT32.max
    if left is not None:
        low, high = _INT32.min + jnp.maximum(left, 0), _INT32.max + jnp.minimum(left, 0)
        least = jnp.clip(query_offset, low, high) - left
    if right is not None:
        low, high = _INT32.min - jnp.minimum(right, 0), _INT32.max - jnp.maximum(right, 0)
        greatest = jnp.clip(query_offset, low, high) + right
    return least, greatest


def in_band(scores: jax.Array, query_offset: Any, left: Any, right: Any) -> jax.Array | bool:
    """Whether `p - left <= j <= p + right`: a causal or sliding-window mask. None is no bound."""
    i, j = indices(scores)
    sides = (None if x is None else _per_entry(scores, x) for x in (left, right))
    least, greatest = band(_per_entry(scores, query_offset), *sides)
    visible: jax.Array | bool = True
    if left is not None:
        visible &= j - i >= least
    if right is not None:
        visible &= j - i <= greatest
    return visible


def _per_entry(scores: jax.Array, value: Any) -> jax.Array:
    value = jnp.asarray(value, jnp.int32)
    return value.reshape(value.shape + (1,) * (scores.ndim - value.ndim))
