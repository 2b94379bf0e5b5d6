"""Which kernels serve a call of `decode_attention`, and their buffers on one device."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _extension
from jaxkern._mechanism.declaration import Arrays, Attributes, Launch, Shaped
from jaxkern._ops.common import rows
from jaxkern._ops.kv_cache import cache_buffers, prefill
from jaxkern._ops.kv_cache.reference import cache
from jaxkern._ops.kv_cache.reference import decode_attention as reference
from jaxkern._ops.kv_cache.reference.packing import Packing

# The decode kernel's tile of queries, and its smallest of slots.
_TILE_ROWS = _MIN_TILE_SLOTS = 16
MAX_MASKED_TOKENS = 64


def uncovered(operands: Shaped, options: reference.Options) -> str | None:
    *tokens, heads, _ = shape = operands["query"].shape
    is_packed = len(tokens) <= operands["lengths"].ndim
    by_token = is_packed and not prefill.reads_in_place(operands, options)
    sequences = math.prod(tokens) if by_token else operands["lengths"].size
    tiles = sequences * (cache.capacity(operands) // _MIN_TILE_SLOTS + 1)
    if max(tiles, math.prod(tokens) * heads) >= cache_buffers.TOO_MANY:
        return (
            "the kernels take fewer than 2**34 slots and 2**30 queries in all, but "
            f"query has the shape {shape} and a sequence has {cache.capacity(operands)} slots"
        )
    return cache_buffers.uncovered(operands, "query") or cache_buffers.head_too_large(operands)


def attributes(options: reference.Options) -> Attributes:
    return {name: x for name, x in rows.attributes(options).items() if name != "value_size"}


def _most_packed_tokens(buffers: Shaped) -> int:
    """Of a packed sequence that the decode kernel takes: those whose queries fill one tile."""
    return max(_TILE_ROWS // (buffers["query"].shape[-2] // buffers["key_cache"].shape[-2]), 1)


def workspace(buffers: Shaped, batch_invariant: bool) -> int:
    """Room for the partial results of split-KV, until they are combined."""
    _, tokens, heads, head_size = buffers["query"].shape
    return _extension.kernels.decode_workspace(
        buffers["lengths"].shape[0],
        _most_packed_tokens(buffers) if "first_tokens" in buffers else tokens,
        heads,
        buffers["key_cache"].shape[-2],
        head_size,
        buffers["out"].shape[-1],
        batch_invariant,
    )


def adapt(launch: Launch, operands: Arrays, wanted: Shaped, options: reference.Options) -> Arrays:
    def decode(buffers: Arrays, names: Shaped = wanted) -> Arrays:
        tokens = buffers["query"].shape[:-1]
        shapes = {
            "out": jax.ShapeDtypeStruct((*tokens, options.value_size), buffers["query"].dtype),
            "residual": jax.ShapeDtypeStruct(tokens, np.float32),
        }
        results = launch(buffers, {name: shapes[name] for name in names})
        return {name: results[name] for name in names}

    flat, packed = reference.flatten(operands)
    fits_prefill = prefill.reads_in_place(flat, options)
    if packed is not None and fits_prefill:
        decoded = decode(_short_sequences(flat, packed), {"out": None, "residual": None})
        tiles = packed.cut(prefill.TILE_ROWS, longer_than=_most_packed_tokens(flat))
        live = cache.live(flat, packed.tokens, options.window_left)
        results = prefill.attend_tiles(
            flat, tiles, live, options, {name: x.squeeze(1) for name, x in decoded.items()}
        )
    elif packed is not None:
        by_token = reference.as_sequences(flat, packed, packed.cut(1), options)
        results = decode(by_token | {"query": flat["query"][:, None]})
    elif prefill.is_prefill(flat) and prefill.is_dense(flat, options):
        results = prefill.attend_densely(flat, options)
    elif prefill.is_prefill(flat) and fits_prefill:
        results = prefill.attend_in_place(flat, options)
    else:
        results = decode(
            flat | ({"new_mask": _bits(flat["new_mask"])} if "new_mask" in flat else {})
        )
    return {name: results[name].reshape(x.shape) for name, x in wanted.items()}


def _short_sequences(flat: Arrays, packed: Packing) -> Arrays:
    counts = jnp.where(packed.counts <= _most_packed_tokens(flat), packed.counts, 0)
    query = flat["query"][:, None]
    return flat | {"query": query, "new_lengths": counts, "first_tokens": packed.first_tokens}


def _bits(mask: jax.Array) -> jax.Array:
    """Two words for each row."""
    mask = jnp.pad(mask, [(0, 0), (0, 0), (0, MAX_MASKED_TOKENS - mask.shape[-1])])
    places = np.uint32(1) << np.arange(32, dtype=np.uint32)[None, None, None]
    return jnp.where(mask.reshape(*mask.shape[:2], 2, 32), places, 0).sum(-1, jnp.uint32)
