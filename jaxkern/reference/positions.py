"""Where queries and keys stand in scores of the shape `[..., H, T, S]`."""

from typing import Any

import jax
import jax.numpy as jnp

# An offset this large already puts every key on one side, and positions still fit 32 bits.
_FARTHEST_OFFSET = 2**30


def indices(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The query's index `i` and the key's index `j` of each score."""
    shape = (1,) * (scores.ndim - 2) + scores.shape[-2:]
    i, j = (jax.lax.broadcasted_iota(jnp.int32, shape, scores.ndim + dim) for dim in (-2, -1))
    return i, j


def distance(scores: jax.Array, query_offset: Any) -> jax.Array:
    """`i + query_offset - j`, for an int or an array of the batch's rank."""
    i, j = indices(scores)
    offset = jnp.clip(jnp.asarray(query_offset, jnp.int32), -_FARTHEST_OFFSET, _FARTHEST_OFFSET)
    return i + offset.reshape(offset.shape + (1,) * (scores.ndim - offset.ndim)) - j
