"""`BlockMask`: a mask stored by blocks, and what attention makes of one."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._mechanism.declaration import Arrays, Shape
from jaxkern._ops.attention.reference import block_mask
from jaxkern._ops.common import arguments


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
        """Boolean `[B, H, T, S]`, True where a key is visible. Out of room, some blocks are lost.

        Masks that `vmap` or `scan` has stacked keep their leading axes.
        """
        if self.blocks.ndim > 4:
            return jax.vmap(BlockMask.to_dense)(self)
        return block_mask.to_dense(self.blocks, self.bits, self.query_length, self.key_length)


jax.export.register_pytree_node_serialization(
    BlockMask,
    serialized_name="jaxkern.BlockMask",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def checked_operands(mask: BlockMask, scores: Shape) -> Arrays:
    """Unlike an array, a `BlockMask` broadcasts along no queries or keys."""
    *batch, _, queries, keys = scores
    if (mask.query_length, mask.key_length) != (queries, keys):
        raise ValueError(
            f"mask must be built for the call's {queries} queries and {keys} keys, but got a "
            f"BlockMask for {mask.query_length} and {mask.key_length}. Pass those lengths to "
            "jaxkern.block_mask."
        )
    blocks, bits = jnp.asarray(mask.blocks), jnp.asarray(mask.bits)
    grid = tuple(-(-length // block_mask.BLOCK) for length in (queries, keys))
    block = (block_mask.SQUARES, block_mask.SQUARES, block_mask.SQUARE)
    expected = np.dtype(np.int32), grid, np.dtype(np.uint16), block, blocks.ndim
    if (blocks.dtype, blocks.shape[-2:], bits.dtype, bits.shape[-3:], bits.ndim) != expected:
        raise ValueError(
            f"mask must hold int32 blocks [B, H, {grid[0]}, {grid[1]}] and uint16 bits "
            f"[room, 8, 8, 16], but got {jax.typeof(blocks)} and {jax.typeof(bits)}. Make it with "
            "jaxkern.block_mask."
        )
    if not bits.shape[-4]:  # The kernels take no empty buffer.
        bits = jnp.zeros((*bits.shape[:-4], 1, *block), bits.dtype)
    # The batch shares the bits. Only masks that are stacked have their own.
    bits = jnp.expand_dims(bits, -5)
    if not batch and blocks.shape[:-3] == (1,):
        blocks, bits = blocks[0], bits[0]
    arguments.require_broadcast(
        "mask", (*blocks.shape[:-2], queries, keys), scores, "[..., H, T, S]"
    )
    missing = len(scores) - blocks.ndim
    return {
        "mask_blocks": arguments.with_batch_axes(blocks, missing),
        "mask_bits": arguments.with_batch_axes(bits, missing),
    }


def nan_if_out_of_room(operands: Arrays, sinks: jax.Array) -> jax.Array:
    """A NaN sink spoils its head's results and reaches the gradients, with no pass over them.

    Shapes cannot rule it out, since a slice of the table still indexes the whole mask's bits. Each
    matrix answers for itself, so that devices exchange nothing.
    """
    lacks_room = (operands["mask_blocks"] >= operands["mask_bits"].shape[-4]).any((-2, -1))
    return sinks + jnp.where(lacks_room, jnp.nan, 0).astype(sinks.dtype)
