"""Where a sequence's slots lie in a contiguous or paged KV cache, and which of them count.

With one batch axis, which `with_one_batch_axis` leaves:

    key_cache, value_cache [B, capacity, K, D]
    or [pages, page_size, K, D] beside page_table [B, max_pages]

A latent cache has no `value_cache`. An fp8 one may have `key_scale` and `value_scale` `[B, K]`.
With `owners`, the call's sequences are pieces of those, which the caches and the table have.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._numerics import Arrays, divide, round_to_e4m3, wide_dtype
from jaxkern._ops.kv_cache.reference.packing import Pieces

CACHES, SCALES = ("key_cache", "value_cache"), ("key_scale", "value_scale")
SHARED_BY_PIECES = (*CACHES, "page_table")
FP8 = jnp.dtype(jnp.float8_e4m3fn)
# Operands that all sequences may share, and how many axes they have after the batch axes.
_SHARED = (
    {"scale": 0}
    | dict.fromkeys((*SCALES, "alibi_slopes", "sinks", "frequencies", "frequencies_low"), 1)
    | dict.fromkeys(("query_norm_scale", "key_norm_scale"), 1)
)


def sides(operands: Any) -> tuple[str, ...]:
    return ("key", "value") if "value_cache" in operands else ("key",)


def capacity(operands: Any) -> int:
    """The slots of one sequence."""
    slots = operands["key_cache"].shape[-3]
    return slots * operands["page_table"].shape[-1] if "page_table" in operands else slots


def with_one_batch_axis(operands: Arrays, batch: tuple[int, ...]) -> Arrays:
    """Flattens the batch axes. What all sequences share keeps one entry."""

    def flatten(array: jax.Array, rank: int) -> jax.Array:
        leading, own = array.shape[: array.ndim - rank], array.shape[array.ndim - rank :]
        if math.prod(leading) == 1:
            return array.reshape(1, *own)
        padded = array.reshape(*leading, *(1,) * (len(batch) - len(leading)), *own)
        return jnp.broadcast_to(padded, (*batch, *own)).reshape(math.prod(batch), *own)

    is_paged = "page_table" in operands
    flat = {
        name: flatten(x, _SHARED.get(name, x.ndim - len(batch)))
        for name, x in operands.items()
        if not (is_paged and name in CACHES)
    }
    if not is_paged:
        return flat

    # Under `vmap` there may be several pools of pages. They become one, with new page numbers.
    caches = {name: operands[name] for name in CACHES if name in operands}
    *leading, pages = jnp.broadcast_shapes(*(x.shape[:-3] for x in caches.values()))
    if (pools := math.prod(leading)) != 1:
        table = flat["page_table"]
        pool = flatten(jnp.arange(pools, dtype=jnp.int32).reshape(*leading, 1), 1)
        flat["page_table"] = jnp.where(_is_page(table, pages), table + pool * pages, -1)
    return {
        name: jax.lax.collapse(jnp.broadcast_to(x, (*leading, pages, *x.shape[-3:])), 0, -3)
        for name, x in caches.items()
    } | flat


def by_piece(flat: Arrays, pieces: Pieces) -> Arrays:
    """Gives each piece its sequence's operands. It finds the large ones by its owner instead."""

    def of_pieces(name: str, x: jax.Array) -> jax.Array:
        return (
            x if name in SHARED_BY_PIECES else (pieces.take if name in _SHARED else pieces.each)(x)
        )

    return {name: of_pieces(name, x) for name, x in flat.items()} | {"owners": pieces.owners}


def _owned(array: jax.Array, operands: Arrays) -> jax.Array:
    if "owners" not in operands:
        return array
    if array.size == 0:
        return jnp.zeros_like(array, shape=operands["owners"].shape + array.shape[1:])
    return array[operands["owners"]]


def _is_page(numbers: jax.Array, pages: int) -> jax.Array:
    return (numbers >= 0) & (numbers < pages)


def write(operands: Arrays, side: str) -> jax.Array:
    """That cache with the real tokens of its rows, `[B, T, K, D]`, from `past_lengths` on."""
    cache, rows = operands[f"{side}_cache"], operands[side]
    if 0 in (*cache.shape, capacity(operands)):
        return cache
    if cache.dtype == FP8:
        rows = divide(rows.astype(wide_dtype(rows)), _scales(operands, side))
        rows = round_to_e4m3(rows).astype(FP8)
    tokens = jnp.arange(rows.shape[1], dtype=jnp.int32)[None]
    # A sum that wraps is negative, and so dropped as it should be.
    slots = operands["past_lengths"][:, None] + tokens
    kept = (slots >= 0) & (slots < capacity(operands))
    if "new_lengths" in operands:
        kept &= tokens < operands["new_lengths"][:, None]
    pages, page_size = cache.shape[:2]
    # Tokens that share a slot race in the kernel too. To order them, JAX's derivative would add a
    # scatter that fails under a `vmap` over an Explicit axis.
    how: dict[str, Any] = {"mode": "drop", "unique_indices": True}
    if "page_table" in operands:
        table = _owned(operands["page_table"], operands)
        page = jnp.take_along_axis(table, slots // page_size, 1, mode="clip")
    elif "owners" in operands:
        page = operands["owners"][:, None]
    else:
        put = jax.vmap(lambda own, at, new: own.at[at].set(new, **how))
        return put(cache, jnp.where(kept, slots, page_size), rows)
    page = jnp.where(kept & _is_page(page, pages), page, pages)
    return cache.at[page, slots % page_size].set(rows, **how)


def _scales(operands: Arrays, side: str) -> jax.Array | int:
    name = f"{side}_scale"
    return operands[name][:, None, :, None] if name in operands else 1


def read(operands: Arrays, side: str, is_live: jax.Array, wide: Any) -> jax.Array:
    """Every slot of every sequence, `[B, capacity, K, D]`; an fp8 cache's in the dtype `wide`.

    Those that are not live are zeros, since a NaN would survive a weight of zero.
    """
    cache = operands[f"{side}_cache"]
    if "page_table" in operands:
        table = _owned(operands["page_table"], operands)
        shape = (table.shape[0], capacity(operands), *cache.shape[2:])
        if cache.size == 0:
            cache = jnp.zeros(shape, cache.dtype)
        else:
            cache = jnp.take(cache, table, axis=0, mode="clip").reshape(shape)
    else:
        cache = _owned(cache, operands)
    if cache.dtype != FP8:
        return jnp.where(is_live[..., None, None], cache, 0)
    return jnp.where(is_live[..., None, None], cache.astype(wide), 0) * _scales(operands, side)


class Live(NamedTuple):
    """For each sequence, `[B]`. A bad one has no queries and no slots."""

    first: jax.Array
    end: jax.Array
    """The slots from `first` up to this are those that some query sees."""
    position: jax.Array
    """The slot of the first query."""
    queries: jax.Array
    is_bad: jax.Array
    """Whether a length, or the page number of a live slot, is out of range."""


def live(operands: Arrays, tokens: int, window: int | None) -> Live:
    lengths = operands["lengths"]
    queries = operands.get("new_lengths", jnp.full_like(lengths, tokens))
    is_bad = (lengths < 0) | (lengths > capacity(operands)) | (queries < 0) | (queries > tokens)
    position = jnp.where(is_bad, 0, lengths - queries)
    end = jnp.where(is_bad | (queries == 0), 0, lengths)
    first = jnp.maximum(operands.get("starts", jnp.zeros_like(lengths)), 0)
    if window is not None:
        first = jnp.maximum(first, jnp.maximum(position, window) - window)
    first = jnp.minimum(first, end)

    if "page_table" in operands:
        table = _owned(operands["page_table"], operands)
        pages, page_size = operands["key_cache"].shape[:2]
        origins = page_size * jnp.arange(table.shape[1], dtype=jnp.int32)[None]
        used = jnp.maximum(origins, first[:, None]) < jnp.minimum(origins + page_size, end[:, None])
        is_bad |= (used & ~_is_page(table, pages)).any(1)
    first, end, position, queries = (
        jnp.where(is_bad, 0, x) for x in (first, end, position, queries)
    )
    return Live(first, end, position, queries, is_bad)
