"""Prefill: sends many new tokens through the dense attention kernels, on one device's arrays.

Those take contiguous keys, and mask only what lies past a length. So where the live slots may start
later, or lie in a paged KV cache, a kernel first gathers them to the front of dense arrays.
"""

import math
from typing import Any

import jax.numpy as jnp

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import Arrays, Operation, Pass
from jaxkern._ops.attention import ATTENTION
from jaxkern._ops.kv_cache import cache_buffers
from jaxkern._ops.kv_cache.reference import cache
from jaxkern._ops.kv_cache.reference import decode_attention as reference

# The decode kernel reads the keys once for every 16 rows of a GQA group, and the dense ones once
# for each head. Those also need enough queries to fill their taller tiles, and the GPU.
_MAX_DECODE_TOKENS = 16
_MAX_DECODE_ROWS = 2048

_GATHER_PASS = Pass("jaxkern_gather_kv", reference.gather)


def _declare_gather(is_paged: bool) -> Operation:
    dense = f"sequences {'table_pages ' * is_paged}slots key_heads head_size"
    cached = f"{'pages' if is_paged else 'sequences'} slots key_heads head_size"
    operation = Operation(
        name="decode_attention",
        forward=_GATHER_PASS,
        axes=dict.fromkeys(cache.CACHES, cached)
        | {"starts": "sequences", "lengths": "sequences", "page_table": "sequences table_pages"}
        | dict.fromkeys(("key", "value"), dense),
        results=lambda operands, _: dict.fromkeys(("key", "value"), operands["key_cache"].dtype),
        uncovered=cache_buffers.uncovered,
        attributes=lambda options: {},
    )
    return primitive.register(operation)


_GATHER = {is_paged: _declare_gather(is_paged) for is_paged in (False, True)}


def is_prefill(query: Any) -> bool:
    """For queries `[B, T, H, D]`."""
    rows = math.prod(query.shape[:-1])
    return query.shape[1] > _MAX_DECODE_TOKENS and rows > _MAX_DECODE_ROWS


def _dense_keys(operands: Arrays, live: cache.Live, options: reference.Options) -> Arrays:
    is_paged = "page_table" in operands
    if not is_paged and "starts" not in operands and options.window_left is None:
        return {"key": operands["key_cache"], "value": operands["value_cache"]}
    sources = {x: operands[x] for x in (*cache.CACHES, "page_table") if x in operands}
    sources |= {"starts": live.first, "lengths": live.end}
    gathered = pairing.run_kernel(_GATHER[is_paged], sources, None, "key", "value")
    return {name: x.reshape(len(x), -1, *x.shape[-2:]) for name, x in gathered.items()}


def attend(operands: Arrays, options: reference.Options) -> Arrays:
    """`decode_attention`'s pass, on operands with one batch axis."""
    batch, tokens, heads, _ = operands["query"].shape
    live = cache.live(operands, tokens, options.window_left)
    dense = _dense_keys(operands, live, options) | {
        "query": operands["query"],
        "query_offset": live.position - live.first,
        "query_lengths": jnp.where(live.is_bad, tokens, live.queries),
        "key_lengths": live.end - live.first,
    }
    # A sink of NaN spoils every row of a bad sequence, without another pass over the output.
    sinks = jnp.where(live.is_bad[:, None], jnp.nan, operands.get("sinks", -jnp.inf))
    dense["sinks"] = jnp.broadcast_to(sinks.astype(jnp.float32), (batch, heads))
    for name in sorted({"scale", "alibi_slopes"} & operands.keys()):
        dense[name] = jnp.broadcast_to(operands[name], (batch, *operands[name].shape[1:]))
    return pairing.run_kernel(
        ATTENTION, dense, options.for_attention(dense["query"]), "out", "residual"
    )
