"""Prefill: sends many new tokens through attention's forward kernels, on one device's arrays."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._mechanism import dispatch, pairing
from jaxkern._mechanism.declaration import Arrays, Attributes, Kernel, Shaped
from jaxkern._ops.attention import ATTENTION
from jaxkern._ops.common import rows
from jaxkern._ops.kv_cache import cache_buffers
from jaxkern._ops.kv_cache.reference import cache
from jaxkern._ops.kv_cache.reference import decode_attention as reference
from jaxkern._ops.kv_cache.reference.packing import Packing, Pieces

# The decode kernel reads the keys once for every 16 rows of a GQA group, and the dense ones once
# for each head. Those also need enough queries to fill their taller tiles, and the GPU.
_MAX_DECODE_TOKENS = 16
_MAX_DECODE_ROWS = 2048
_MAX_SLOTS, _MAX_TILES = 2**29, 2**26
TILE_ROWS = reference.LARGEST_PIECE


def _attributes(options: reference.Options) -> Attributes:
    return {k: x for k, x in rows.attributes(options).items() if k in reference.SCORING}


PREFILL = Kernel(
    "jaxkern_prefill_attention",
    reference.prefill,
    _attributes,
    workspace=lambda buffers: 4,
    aliases={"out": "decoded_out", "residual": "decoded_residual"},
)


def is_prefill(flat: Arrays) -> bool:
    """For queries `[B, T, H, D]`."""
    shape = flat["query"].shape
    is_large = shape[1] > _MAX_DECODE_TOKENS and math.prod(shape[:-1]) > _MAX_DECODE_ROWS
    return is_large and "new_mask" not in flat


def is_dense(flat: Arrays, options: reference.Options) -> bool:
    """Whether the caches are keys and values as `dot_product_attention` takes them."""
    is_plain = "value_cache" in flat and flat["key_cache"].dtype == flat["query"].dtype
    starts_at_zero = "starts" not in flat and options.window_left is None
    return is_plain and starts_at_zero and "page_table" not in flat


def reads_in_place(flat: Shaped, options: reference.Options) -> bool:
    """Whether the prefill kernel takes these caches, which cannot be padded without a copy."""
    sizes = [options.value_size, *(flat[f"{side}_cache"].shape[-1] for side in cache.sides(flat))]
    *tokens, heads, _ = flat["query"].shape
    tiles = math.prod(tokens) // TILE_ROWS + 2 * flat["lengths"].size
    is_small = cache.capacity(flat) <= _MAX_SLOTS and tiles * heads <= _MAX_TILES
    return is_small and all(x % 8 == 0 and x <= cache_buffers.MAX_HEAD_SIZE for x in sizes)


def _spoiling(sinks: jax.Array | float, is_bad: jax.Array, heads: int) -> jax.Array:
    """A sink of NaN spoils every row of a bad sequence, without another pass over the output."""
    sinks = jnp.where(is_bad[:, None], jnp.nan, sinks)
    return jnp.broadcast_to(sinks.astype(jnp.float32), (len(is_bad), heads))


def attend_densely(flat: Arrays, options: reference.Options) -> Arrays:
    batch, tokens, heads, _ = flat["query"].shape
    live = cache.live(flat, tokens, None)
    dense = {
        "query": flat["query"],
        "key": flat["key_cache"],
        "value": flat["value_cache"],
        "query_offset": live.position,
        "query_lengths": jnp.where(live.is_bad, tokens, live.queries),
        "key_lengths": live.end,
        "sinks": _spoiling(flat.get("sinks", -jnp.inf), live.is_bad, heads),
    }
    for name in sorted({"scale", "alibi_slopes"} & flat.keys()):
        dense[name] = jnp.broadcast_to(flat[name], (batch, *flat[name].shape[1:]))
    return pairing.run_kernel(
        ATTENTION, dense, options.for_attention(dense["key"]), "out", "residual"
    )


def attend_in_place(flat: Arrays, options: reference.Options) -> Arrays:
    batch, tokens = flat["query"].shape[:2]
    tiles = Packing.even(batch, tokens).cut(TILE_ROWS, most=batch * -(-tokens // TILE_ROWS))
    packed = flat | {"query": jax.lax.collapse(flat["query"], 0, 2)}
    return attend_tiles(packed, tiles, cache.live(flat, tokens, options.window_left), options, {})


def attend_tiles(
    flat: Arrays, tiles: Pieces, live: cache.Live, options: reference.Options, decoded: Arrays
) -> Arrays:
    """For queries `[N, H, D]`. The tokens of no tile keep the results in `decoded`."""
    query = flat["query"]
    first, end, position, queries, is_bad = map(tiles.each, live)
    queries = jnp.where(tiles.is_padding, 0, (queries - tiles.offsets).clip(0, tiles.counts))
    sinks = tiles.take(flat["sinks"]) if "sinks" in flat else -jnp.inf
    sinks = jnp.where(tiles.is_padding[:, None], -jnp.inf, sinks)
    is_bad = jnp.where(tiles.is_padding, tiles.is_spoiled, is_bad)
    buffers = {name: flat[name] for name in (*cache.SHARED_BY_PIECES, "query") if name in flat}
    buffers |= {name: tiles.take(flat[name]) for name in cache.SCALES if name in flat}
    buffers |= {name: tiles.each(flat[name]) for name in ("scale", "alibi_slopes") if name in flat}
    buffers |= {
        "owners": tiles.owners,
        "tile_count": tiles.in_use,
        "first_tokens": tiles.first_tokens,
        "token_counts": tiles.counts,
        "first_slots": first,
        "query_offset": position + tiles.offsets - first,
        "query_lengths": queries,
        "key_lengths": end - first,
        "sinks": _spoiling(sinks, is_bad, query.shape[1]),
    }
    buffers |= {f"decoded_{name}": x for name, x in decoded.items()}
    wanted = {
        "out": jax.ShapeDtypeStruct((*query.shape[:2], options.value_size), query.dtype),
        "residual": jax.ShapeDtypeStruct(query.shape[:2], np.float32),
    }
    return dispatch.on_gpu(PREFILL, buffers, wanted, options)
