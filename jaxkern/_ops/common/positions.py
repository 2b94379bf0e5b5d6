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
    return abs((i - j).astype(scores.dtype) + _offset(scores, query_offset).astype(scores.dtype))


def in_band(
    scores: jax.Array, query_offset: Any, left: int | None, right: int | None
) -> jax.Array | bool:
    """Whether `p - left <= j <= p + right`: a causal or sliding-window mask. None is no bound."""
    (i, j), offset = indices(scores), _offset(scores, query_offset)
    visible: jax.Array | bool = True
    if left is not None:
        visible &= j - i >= jnp.maximum(offset, _INT32.min + left) - left
    if right is not None:
        visible &= j - i <= jnp.minimum(offset, _INT32.max - right) + right
    return visible


def _offset(scores: jax.Array, query_offset: Any) -> jax.Array:
    offset = jnp.asarray(query_offset, jnp.int32)
    return offset.reshape(offset.shape + (1,) * (scores.ndim - offset.ndim))
