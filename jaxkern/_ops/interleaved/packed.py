"""Checks MXNet's packed, time-first projections and names their axes. Nothing is copied."""

from typing import Any

import jax

from jaxkern._ops.common import arguments

_WIDTHS = {1: "H*D", 2: "H*2*D", 3: "H*3*D"}


def split_heads(name: str, array: Any, heads: Any, parts: int) -> jax.Array:
    """`[..., S, B, H*parts*D]` as `[..., S, B, H, parts, D]`."""
    heads = arguments.count("heads", heads)
    array = arguments.floats(name, array)
    arguments.require_axes(name, array, 3, f"[..., length, B, {_WIDTHS[parts]}]")
    *leading, width = array.shape
    if width % (heads * parts):
        raise ValueError(
            f"the last axis of {name} must be {_WIDTHS[parts]}, a multiple of {heads * parts} for "
            f"heads={heads}, but got the shape {array.shape}. Pass the number of heads that the "
            "projection was built for."
        )
    return array.reshape(*leading, heads, parts, width // (heads * parts))


def query_and_kv(q: Any, kv: Any, heads: Any) -> tuple[jax.Array, jax.Array]:
    """The pair as `[..., T, B, H, D]` and `[..., S, B, H, 2, D]`."""
    q, kv = arguments.floats("q", q), arguments.floats("kv", kv)
    query, packed = split_heads("q", q, heads, 1).squeeze(-2), split_heads("kv", kv, heads, 2)
    arguments.require_dtype("kv", kv, "q", q)
    expected = (*q.shape[:-3], kv.shape[-3], q.shape[-2], 2 * q.shape[-1])
    fix = "Project q and kv for the same batch, heads and head size"
    arguments.require_shape("kv", kv, expected, f"[..., S, B, H*2*D] for q of shape {q.shape}", fix)
    return query, packed
