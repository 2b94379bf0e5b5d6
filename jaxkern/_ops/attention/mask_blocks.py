"""`BlockMask`: a mask stored by blocks, and what attention makes of one."""

import dataclasses
import json
import math

import jax
import jax.numpy as jnp

BLOCK = 128
# The side of a square of the kernels' `MaskBits`, and the bits of a word.
SQUARE = 16
SQUARES = BLOCK // SQUARE
# In the table. Any other entry is the index of a partial block.
FULL, EMPTY = -2, -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class BlockMask:
    """An attention mask in blocks of 128 queries by 128 keys, with bits for the partial ones alone.

    Make one with `block_mask`. It is a pytree, so it passes through `jit`, `vmap`, `scan` and
    `jax.export`, and serves any number of calls. To split one over devices, split `blocks` along
    the batch or the heads, and leave `bits` whole.

    Args:
        blocks: int32 `[B, H, ceil(T / 128), ceil(S / 128)]`. -1 for an empty block, -2 for a full
            one, and else an index into `bits`. `B` and `H` are 1 where the mask is shared.
        bits: uint16 `[room, 8, 8, 16]`. Bit `j % 16` of `bits[n, i // 16, j // 16, i % 16]` says
            whether query `i` of partial block `n` sees its key `j`.
        query_length: `T`.
        key_length: `S`.

    Example:
        ```python
        mask = jk.block_mask(lambda b, h, i, j: j <= i, 256, 256)
        assert isinstance(mask, jk.BlockMask)
        assert mask.blocks[0, 0].tolist() == [[0, -1], [-2, 1]]
        assert (mask.to_dense() == jnp.tri(256, dtype=bool)).all()
        ```
    """

    __module__ = "jaxkern"

    blocks: jax.Array
    bits: jax.Array
    query_length: int = dataclasses.field(metadata={"static": True})
    key_length: int = dataclasses.field(metadata={"static": True})

    def to_dense(self) -> jax.Array:
        """Boolean `[B, H, T, S]`, True where a key is visible. A block that got no room is False.

        Masks that `vmap` or `scan` has stacked keep their leading axes.
        """
        if self.blocks.ndim > 4:
            return jax.vmap(BlockMask.to_dense)(self)
        *matrices, rows, columns = self.blocks.shape
        # Counted from the end, FULL and EMPTY are the indices of these two.
        full = jnp.full((1, *self.bits.shape[1:]), 2**SQUARE - 1, jnp.uint16)
        bits = jnp.concatenate([self.bits, full, ~full])
        index = jnp.where(self.blocks < len(self.bits), self.blocks, EMPTY)
        words = bits.at[index].get(out_sharding=_with_whole_axes(index, 3))
        words = words.transpose(0, 1, 2, 4, 6, 3, 5)[..., None]
        visible = (words & jax.lax.expand_dims(_key_bits(), range(words.ndim - 1))) != 0
        shape = (*matrices, rows * BLOCK, columns * BLOCK)
        visible = visible.reshape(shape, out_sharding=_with_whole_axes(index, 0))
        return visible[..., : self.query_length, : self.key_length]


jax.export.register_pytree_node_serialization(
    BlockMask,
    serialized_name="jaxkern.BlockMask",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def _key_bits() -> jax.Array:
    return 1 << jnp.arange(SQUARE, dtype=jnp.uint16)


def _with_whole_axes(array: jax.Array, count: int) -> jax.NamedSharding | None:
    """Its sharding along Explicit axes, if any, for an array with that many more axes."""
    sharding = jax.typeof(array).sharding
    spec = jax.P(*sharding.spec, *[None] * count)
    return sharding.update(spec=spec) if any(sharding.spec) else None


def pack(visible: jax.Array) -> jax.Array:
    """The bits of one boolean block."""
    squares = visible.reshape(SQUARES, SQUARE, SQUARES, SQUARE).swapaxes(1, 2)
    return jnp.where(squares, _key_bits()[None, None, None], 0).sum(-1, jnp.uint16)


def checked_dense(mask: BlockMask, queries: int, keys: int) -> jax.Array:
    """The form that the kernels read. Unlike an array, it broadcasts along no queries or keys."""
    if (mask.query_length, mask.key_length) != (queries, keys):
        raise ValueError(
            f"mask must be built for the call's {queries} queries and {keys} keys, but got a "
            f"BlockMask for {mask.query_length} and {mask.key_length}. Pass those lengths to "
            "jaxkern.block_mask."
        )
    return mask.to_dense()


def nan_if_out_of_room(mask: BlockMask, result: jax.Array) -> jax.Array:
    """By a factor, so that it reaches the gradients too."""
    room = mask.bits.shape[-4]
    if room >= math.prod(mask.blocks.shape[-4:]):
        return result
    return result * jnp.where((mask.blocks >= room).any(), jnp.nan, 1).astype(result.dtype)
