"""A mask's table of blocks and their bits, as `BlockMask` describes them, in plain JAX."""

import math

import jax
import jax.numpy as jnp

BLOCK = 128
# The side of a square of the kernels' `MaskBits`, and the bits of a word.
SQUARE = 16
SQUARES = BLOCK // SQUARE
# In the table. Any other entry is the index of a partial block.
FULL, EMPTY = -2, -1


def pack(visible: jax.Array) -> jax.Array:
    """The bits of one boolean block."""
    squares = visible.reshape(SQUARES, SQUARE, SQUARES, SQUARE).swapaxes(1, 2)
    return jnp.where(squares, _key_bits()[None, None, None], 0).sum(-1, jnp.uint16)


def pooled(blocks: jax.Array, bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Joins the batch axes of `bits`, which stacked masks have, into one list of blocks."""
    *batch, room = bits.shape[:-3]
    if math.prod(batch) != 1:
        first = room * jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(*batch, 1, 1, 1)
        blocks = jnp.where(blocks >= room, EMPTY, jnp.where(blocks >= 0, blocks + first, blocks))
    return blocks, jax.lax.collapse(bits, 0, bits.ndim - 3)


def to_dense(blocks: jax.Array, bits: jax.Array, queries: int, keys: int) -> jax.Array:
    """For `bits` without batch axes."""
    *matrices, rows, columns = blocks.shape
    index = jnp.where(blocks < len(bits), blocks, EMPTY)
    # Counted from the end, FULL and EMPTY are the indices of these two.
    full = jnp.full((1, *bits.shape[1:]), 2**SQUARE - 1, jnp.uint16)
    words = (
        jnp.concatenate([bits, full, ~full]).at[index].get(out_sharding=_with_whole_axes(index, 3))
    )
    words = jnp.moveaxis(words, (-3, -1), (-4, -3))[..., None]
    visible = (words & jax.lax.expand_dims(_key_bits(), range(words.ndim - 1))) != 0
    shape = (*matrices, rows * BLOCK, columns * BLOCK)
    return visible.reshape(shape, out_sharding=_with_whole_axes(index, 0))[..., :queries, :keys]


def _key_bits() -> jax.Array:
    return 1 << jnp.arange(SQUARE, dtype=jnp.uint16)


def _with_whole_axes(array: jax.Array, count: int) -> jax.NamedSharding | None:
    """Its sharding along Explicit axes, if any, for an array with that many more axes."""
    sharding = jax.typeof(array).sharding
    spec = jax.P(*sharding.spec, *[None] * count)
    return sharding.update(spec=spec) if any(sharding.spec) else None
