"""Attention's dropout pattern: a hash of the key and of `(b, h, i, j)`.

Each `(b, h)` gets two seed words. One is hashed with `i` and the other with `j`, once per row and
column. A score is kept if the product of the two hashes, made odd, reaches `rate * 2**32`: one
multiplication, in whatever order a kernel visits them.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops.common.hashing import STRIDE, absorb, mix


def seeds(key: jax.Array, batch_shape: tuple[int, ...], heads: int) -> jax.Array:
    """Two words for each batch entry and head, `[..., H, 2]`, from a typed key."""
    entry = jnp.arange(math.prod(batch_shape), dtype=jnp.uint32).reshape(*batch_shape, 1)
    head = _count(heads, entry.ndim)
    return jnp.stack(absorb((*jax.random.key_data(key), entry, head)), axis=-1)


def keep(seeds: jax.Array, queries: int, keys: int, rate: float) -> jax.Array:
    """Which probabilities survive, `[..., H, T, S]`."""
    row = mix(seeds[..., :1] + _count(queries, seeds.ndim) * STRIDE)
    column = mix(seeds[..., 1:] + _count(keys, seeds.ndim) * STRIDE)
    bits = (row | 1)[..., :, None] * (column | 1)[..., None, :]
    return bits >= np.uint32(int(rate * 2**32))


def _count(size: int, ndim: int) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.uint32, (1,) * (ndim - 1) + (size,), ndim - 1)
