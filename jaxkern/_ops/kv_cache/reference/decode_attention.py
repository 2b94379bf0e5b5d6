"""Attention over a KV cache in plain JAX.

query [..., T, H, D]     lengths, new_lengths, starts, scale [...]     new_mask [..., T, T]
alibi_slopes, sinks [..., H]     the caches, as in `cache`
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import Precision

from jaxkern._numerics import Arrays, padded, wide_dtype
from jaxkern._ops.attention import AttentionOptions, partials, reference_forward
from jaxkern._ops.kv_cache.reference import cache, packing
from jaxkern._ops.kv_cache.reference.packing import Packing, Pieces

LARGEST_PIECE = 128
# Elements of gathered keys or scores. A page table that needs more is read a strip at a time.
_MOST_AT_ONCE, _STRIP = 2**26, 2**21
SCORING = ("scale", "window_left", "softcap")


@dataclasses.dataclass(frozen=True)
class Options:
    """The Python values of a call. `scale` is None when it is an operand."""

    scale: float | None
    window_left: int | None
    softcap: float | None
    batch_invariant: bool
    value_size: int

    def for_attention(self, key: jax.Array, is_causal: bool = True) -> AttentionOptions:
        """float32 keeps its accuracy, so that prefill and decode agree."""
        precision = Precision.DEFAULT if key.dtype.itemsize == 2 else Precision.HIGHEST
        return AttentionOptions(
            scale=self.scale,
            query_offset=None,
            is_causal=is_causal,
            window=None if self.window_left is None else (self.window_left, None),
            softcap=self.softcap,
            dropout_rate=0.0,
            precision=(precision, precision),
            reproducible=False,
        )


def forward(operands: Arrays, options: Options) -> Arrays:
    query = operands["query"]
    flat, packed = flatten(operands)
    if packed is None:
        results = attend(flat, options)
    elif flat["query"].shape[0] == 0:
        results = dict.fromkeys(("out", "residual"), query)
    else:
        # As long as a sequence's share, so that pieces at most double the work and the memory.
        share = packed.tokens // packed.runs.shape[1]
        size = 1 if jax.export.is_symbolic_dim(share) else min(max(share, 1), LARGEST_PIECE)
        pieces = packed.cut(size)
        own = as_sequences(flat, packed, pieces, options)
        results = attend(own | {"query": packing.gather(flat["query"], pieces, size)}, options)
        tokens = flat["query"].shape[0]
        results = {name: packing.scatter(x, pieces, tokens) for name, x in results.items()}
    return {
        "out": results["out"].reshape(*query.shape[:-1], options.value_size),
        "residual": results["residual"].reshape(query.shape[:-1]),
    }


def flatten(operands: Arrays) -> tuple[Arrays, Packing | None]:
    """The operands with one batch axis. Packed queries become `[N, H, D]`."""
    query, lengths = operands["query"], operands["lengths"]
    if not packing.is_packed(query, lengths):
        return cache.with_one_batch_axis(operands, lengths.shape), None
    packed = Packing.of(operands["new_lengths"], query.shape[-3])
    others = {name: x for name, x in operands.items() if name != "query"}
    flat = cache.with_one_batch_axis(others, lengths.shape)
    return flat | {"query": jax.lax.collapse(query, 0, -2), "new_lengths": packed.counts}, packed


def as_sequences(flat: Arrays, packed: Packing, pieces: Pieces, options: Options) -> Arrays:
    """All operands but the query for a call whose sequences are these pieces."""
    live = cache.live(flat, packed.tokens, options.window_left)
    own = cache.by_piece({name: x for name, x in flat.items() if name != "query"}, pieces)
    counts = jnp.where(pieces.is_padding, 0, pieces.counts)
    lengths = jnp.maximum(pieces.take(live.position) + pieces.offsets + counts, 0)
    is_bad = jnp.where(pieces.is_padding, pieces.is_spoiled, pieces.take(live.is_bad))
    own["lengths"] = jnp.where(is_bad, -1, jnp.where(pieces.is_padding, 0, lengths))
    if "sinks" in own:
        own["sinks"] = jnp.where(pieces.is_padding[:, None], -jnp.inf, own["sinks"])
    return own | {"new_lengths": counts}


def attend(flat: Arrays, options: Options) -> Arrays:
    """On operands with one batch axis."""
    live = cache.live(flat, flat["query"].shape[1], options.window_left)
    if columns := _strip_columns(flat):
        results = _attend_in_strips(flat, live, options, columns)
    else:
        results = _attend_from(0, flat, live, options)
    is_bad = live.is_bad[:, None, None]
    return {
        "out": jnp.where(is_bad[..., None], jnp.nan, results["out"]),
        "residual": jnp.where(is_bad, jnp.nan, results["residual"]),
    }


def _attend_from(origin: Any, flat: Arrays, live: cache.Live, options: Options) -> Arrays:
    """Over the slots that `flat` holds, of which the first is each sequence's slot `origin`."""
    slots = origin + jnp.arange(cache.capacity(flat), dtype=jnp.int32)[None]
    is_live = (live.first[:, None] <= slots) & (slots < live.end[:, None])
    key, *value = (
        cache.read(flat, x, is_live, wide_dtype(flat["query"])) for x in cache.sides(flat)
    )
    mask = is_live[:, None]
    if "new_mask" in flat:
        tokens = (slots - live.position[:, None])[:, None]
        mask &= (tokens < 0) | jnp.take_along_axis(flat["new_mask"], tokens, 2, mode="clip")

    dense: Arrays = {x: flat[x] for x in ("query", "scale", "alibi_slopes", "sinks") if x in flat}
    dense |= {"key": key, "value": value[0] if value else key[..., : options.value_size]}
    dense |= {"mask": mask[:, None], "query_lengths": live.queries}
    dense["query_offset"] = live.position - origin
    return reference_forward(dense, options.for_attention(key, "new_mask" not in flat))


def _strip_columns(flat: Arrays) -> int | None:
    """How many columns of the page table to read at a time, unless all fit."""
    (batch, tokens, heads, _), (_, page_size, key_heads, size) = (
        flat["query"].shape,
        flat["key_cache"].shape,
    )
    sizes = batch * page_size, tokens * heads, key_heads * size, cache.capacity(flat)
    if "page_table" not in flat or any(map(jax.export.is_symbolic_dim, sizes)):
        return None
    per_column, width = sizes[0] * max(sizes[1:3]), flat["page_table"].shape[1]
    return (
        max(_STRIP // per_column, 1) if width > 1 and per_column * width > _MOST_AT_ONCE else None
    )


def _attend_in_strips(flat: Arrays, live: cache.Live, options: Options, columns: int) -> Arrays:
    table, slots = padded(flat["page_table"], columns), columns * flat["key_cache"].shape[1]
    without_sinks = {name: x for name, x in flat.items() if name != "sinks"}

    def strip(operands: Arrays, index: Any) -> Arrays:
        own = jax.lax.dynamic_slice_in_dim(table, index * columns, columns, 1)
        return _attend_from(index * slots, operands | {"page_table": own}, live, options)

    @jax.checkpoint
    def add_strip(total: Arrays, index: jax.Array) -> tuple[Arrays, None]:
        is_seen = ((live.first < (index + 1) * slots) & (live.end > index * slots)).any()
        return jax.lax.cond(
            is_seen, lambda: partials.combine(total, strip(without_sinks, index)), lambda: total
        ), None

    later = jnp.arange(1, table.shape[1] // columns, dtype=jnp.int32)
    return jax.lax.scan(add_strip, partials.widen(strip(flat, 0)), later)[0]


def prefill(tiles: Arrays, options: Options) -> Arrays:
    """The prefill kernel, whose buffers `cc/attention/prefill/prefill.h` describes."""
    query, first_tokens, counts = tiles["query"], tiles["first_tokens"], tiles["token_counts"]
    rows = first_tokens[:, None] + jnp.arange(LARGEST_PIECE, dtype=jnp.int32)
    queries, starts = tiles["query_lengths"], tiles["first_slots"]
    lengths = jnp.where(queries > 0, starts + tiles["query_offset"] + queries, 0).clip(0)
    sequences = {"lengths": lengths, "new_lengths": queries, "starts": starts}
    results = attend(tiles | sequences | {"query": query.at[rows].get(mode="clip")}, options)
    written = jnp.where(rows < (first_tokens + counts)[:, None], rows, len(query))
    return {
        name: tiles.get(f"decoded_{name}", jnp.zeros((len(query), *x.shape[2:]), x.dtype))
        .at[written]
        .set(x.astype(tiles.get(f"decoded_{name}", x).dtype), mode="drop")
        for name, x in results.items()
    }
