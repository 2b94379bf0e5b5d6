"""`block_mask`: evaluates a rule into a `BlockMask`, a strip at a time.

One sweep finds which blocks are partial, and so how much room they need. A second, over those
alone, packs their bits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern import _jax_internals
from jaxkern._ops.attention.mask_blocks import BlockMask
from jaxkern._ops.attention.reference.block_mask import BLOCK, EMPTY, FULL, SQUARE, SQUARES, pack
from jaxkern._ops.common import arguments

Rule = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]
# From the four indices of a block in the table to its booleans, `[BLOCK, BLOCK]`.
_BlockRule = Callable[..., jax.Array]

# The blocks of one step: 2**24 pairs, enough to fill a GPU, and 64 MiB for each int32 that XLA
# fails to fuse.
_STRIP = 1024
_PARTIAL = 0


def block_mask(
    rule: Rule,
    query_length: int,
    key_length: int,
    *,
    batch: int | None = None,
    heads: int | None = None,
    max_partial_blocks: int | None = None,
) -> BlockMask:
    """Any attention mask, from a function of the indices, like FlexAttention's `mask_mod`.

    XLA evaluates the rule a strip at a time, so building never holds `T x S` bytes. The result
    takes 4 bytes for each block of 128 x 128, and 2 KiB for each partial one that it has room for.
    The kernels read it as it is. Only the reference expands it.

    Outside `jit`, the mask gets the room that it needs, and each call compiles the rule. Where the
    mask is traced, it has room for `max_partial_blocks`. If it needs more, attention's output and
    LSE are all NaN.

    Args:
        rule: `rule(b, h, i, j)` says whether query `i` sees key `j` in batch entry `b` and query
            head `h`. It is mapped over int32 scalars, all in range, and gives a boolean. It may use
            any `jax.numpy` code, and index JAX arrays that it captures, traced ones too. `i` is the
            query's index, without attention's `query_offset`.
        query_length: `T`.
        key_length: `S`.
        batch: The size of attention's last batch axis. With None, `b` is 0 and the mask is shared.
        heads: The number of query heads. With None, `h` is 0 and the mask is shared.
        max_partial_blocks: The room of a traced mask, over all its batch entries and heads. By
            default all blocks, which takes a bit for each pair.

    Returns:
        A `BlockMask`, to pass as the `mask` of `dot_product_attention`.

    Example:
        ```python
        prefix = jnp.array([3, 10])  # The tokens of each entry that all others see.
        mask = jk.block_mask(lambda b, h, i, j: (j < prefix[b]) | (j <= i), 16, 16, batch=2)
        x = jax.random.normal(jax.random.key(0), (2, 16, 4, 32))
        out = jk.dot_product_attention(x, x, x, mask=mask)
        expected = jax.nn.dot_product_attention(x, x, x, mask=mask.to_dense())
        assert jnp.allclose(out, expected, atol=1e-2)
        ```
    """
    if not callable(rule):
        raise TypeError(
            f"rule must be a function of (b, h, i, j), but got {type(rule).__name__}. Pass an "
            "array as attention's mask itself."
        )
    lengths = _size("query_length", query_length), _size("key_length", key_length)
    batch = 1 if batch is None else _size("batch", batch)
    heads = 1 if heads is None else _size("heads", heads)
    shape = (batch, heads, *(-(-length // BLOCK) for length in lengths))
    room = math.prod(shape)
    if room > arguments.INT32_MAX:
        raise ValueError(
            f"A mask must have fewer than 2**31 blocks, but got {shape}. Pass None for batch or "
            "heads if the rule does not read that index."
        )
    if max_partial_blocks is not None:
        room = min(room, _size("max_partial_blocks", max_partial_blocks))

    evaluate = functools.partial(_evaluate, rule, lengths)
    blocks, count = _number(_classify(evaluate, shape))
    room = room if isinstance(count, jax.core.Tracer) else int(count)
    bits = _pack_partial(evaluate, blocks, count, room)
    # Without room, each matrix's last entry points past the bits, so that every shard shows it.
    i, j = (jax.lax.broadcasted_iota(jnp.int32, shape, dim) for dim in (2, 3))
    is_last = (i == shape[2] - 1) & (j == shape[3] - 1)
    return BlockMask(jnp.where(is_last & (count > room), room, blocks), bits, *lengths)


def _size(name: str, value: Any) -> int:
    if not 0 <= arguments.integer(name, value) <= 2**30:
        raise ValueError(f"{name} must lie in [0, 2**30], but got {value}. Pass a count.")
    return int(value)


def _evaluate(rule: Rule, lengths: tuple[int, int], *block: jax.Array) -> jax.Array:
    b, h, *corner = block
    # The last query and key repeat, so that an edge alone makes no block partial.
    i, j = (
        jnp.minimum(index * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32), length - 1)
        for index, length in zip(corner, lengths, strict=True)
    )
    try:
        return jax.vmap(lambda i: jax.vmap(lambda j: _checked(rule(b, h, i, j)))(j))(i)
    except jax.errors.TracerArrayConversionError as cause:
        raise TypeError(
            "rule gets traced indices, but handed one to NumPy. Use jax.numpy's functions, and "
            "convert each array that it indexes with jnp.asarray."
        ) from cause


def _checked(result: Any) -> jax.Array:
    result = arguments.array("The result of rule", result)
    if result.dtype != bool:
        raise TypeError(
            f"rule must give a boolean, but got {result.dtype}. Return a comparison, and join "
            "several with & and |."
        )
    if result.size != 1:
        raise ValueError(
            f"rule must give one boolean for each (b, h, i, j), but got the shape {result.shape}. "
            "Index each array that it captures, as in ids[b, j]."
        )
    return jnp.asarray(result).reshape(())


def _unravel(place: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, ...]:
    return tuple(x.astype(jnp.int32) for x in jnp.unravel_index(place, shape))


def _strips(count: int) -> tuple[int, int]:
    """How many, and of what one size, so that the rule is compiled once."""
    strips = -(-count // _STRIP)
    return strips, -(-count // max(strips, 1))


def _classify(evaluate: _BlockRule, shape: tuple[int, ...]) -> jax.Array:
    """FULL, EMPTY or _PARTIAL for each block."""
    count = math.prod(shape)
    if count == 0:
        return jnp.zeros(shape, jnp.int32)
    strips, size = _strips(count)

    def kind(place: jax.Array) -> jax.Array:
        seen = evaluate(*_unravel(place, shape)).sum(dtype=jnp.int32)
        return jnp.where(seen == 0, EMPTY, jnp.where(seen == BLOCK**2, FULL, jnp.int32(_PARTIAL)))

    kinds = jax.lax.map(jax.vmap(kind), jnp.arange(strips * size).reshape(strips, size))
    return kinds.ravel()[:count].reshape(shape)


@jax.jit
def _number(kinds: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The table, with the partial blocks numbered in order, and their count."""
    is_partial = kinds == _PARTIAL
    indices = jnp.cumsum(is_partial, dtype=jnp.int32).reshape(kinds.shape) - 1
    return jnp.where(is_partial, indices, kinds), is_partial.sum(dtype=jnp.int32)


def _pack_partial(
    evaluate: _BlockRule, blocks: jax.Array, count: jax.Array, room: int
) -> jax.Array:
    bits = jnp.zeros((room, SQUARES, SQUARES, SQUARE), jnp.uint16)
    if room == 0:
        return bits
    _, size = _strips(room)
    places = jnp.flatnonzero(blocks >= 0, size=room)

    def pack_block(place: jax.Array) -> jax.Array:
        return pack(evaluate(*_unravel(place, blocks.shape)))

    def pack_strip(strip: jax.Array, bits: jax.Array) -> jax.Array:
        # Both slices move back alike where the last strip would stick out.
        own = jax.lax.dynamic_slice_in_dim(places, strip * size, size)
        return jax.lax.dynamic_update_slice_in_dim(bits, jax.vmap(pack_block)(own), strip * size, 0)

    bits, _ = _jax_internals.match_varying_axes([bits, blocks])
    return jax.lax.fori_loop(0, -(-jnp.minimum(count, room) // size), pack_strip, bits)
