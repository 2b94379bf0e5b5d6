"""Attention's dropout pattern: a hash of the key and of `(b, h, i, j)`.

Each `(b, h)` gets two seed words. One is hashed with `i` and the other with `j`, once per row and
column. A score is kept if the product of the two hashes, made odd, reaches `rate * 2**32`: one
multiplication, in whatever order a kernel visits them. All arithmetic is on wrapping 32-bit words.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

# The multipliers of MurmurHash3's finalizer, and 2**32 over the golden ratio.
_FIRST, _SECOND = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)
_STRIDE = np.uint32(0x9E3779B9)


def _mix(word: jax.Array) -> jax.Array:
    word = (word ^ (word >> 16)) * _FIRST
    word = (word ^ (word >> 13)) * _SECOND
    return word ^ (word >> 16)


def seeds(key: jax.Array, batch_shape: tuple[int, ...], heads: int) -> jax.Array:
    """Two words for each batch entry and head, `[..., H, 2]`, from a typed key."""
    entry = jnp.arange(math.prod(batch_shape), dtype=jnp.uint32).reshape(*batch_shape, 1)
    head = _count(heads, entry.ndim)
    low = high = jnp.asarray(_STRIDE)
    for word in (*jax.random.key_data(key), entry, head):
        low = _mix(low ^ word) + high
        high = _mix(high + low)
    return jnp.stack([low, high], axis=-1)


def keep(seeds: jax.Array, queries: int, keys: int, rate: float) -> jax.Array:
    """Which probabilities survive, `[..., H, T, S]`."""
    row = _mix(seeds[..., :1] + _count(queries, seeds.ndim) * _STRIDE)
    column = _mix(seeds[..., 1:] + _count(keys, seeds.ndim) * _STRIDE)
    bits = (row | 1)[..., :, None] * (column | 1)[..., None, :]
    return bits >= np.uint32(int(rate * 2**32))


def _count(size: int, ndim: int) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.uint32, (1,) * (ndim - 1) + (size,), ndim - 1)
