"""Checks that KV caches, page tables and lengths fit each other and the new tokens."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._mechanism.declaration import Arrays, Shape
from jaxkern._ops.common import arguments


def caches(key_cache: Any, value_cache: Any, page_table: Any, batch: Shape) -> Arrays:
    """Both caches and, if there is one, the table, for new tokens with these batch axes."""
    keys = arguments.floats("key_cache", key_cache)
    values = arguments.floats("value_cache", value_cache)
    arguments.require_dtype("value_cache", values, "key_cache", keys)
    fix = "Allocate both caches alike, and pad the smaller heads with zeros"
    arguments.require_shape("value_cache", values, keys.shape, "that of key_cache", fix)
    checked = {"key_cache": keys, "value_cache": values}

    if page_table is None:
        if keys.ndim < 3 or keys.shape[:-3] != batch:
            raise ValueError(
                f"key_cache must be [..., capacity, K, D] with the batch axes {batch} of the new "
                f"tokens, but got the shape {keys.shape}. For caches of pages, pass page_table."
            )
        return checked
    if keys.ndim != 4:
        raise ValueError(
            f"Beside page_table, key_cache must be [pages, page_size, K, D], but got the shape "
            f"{keys.shape}. All sequences share its pages, so give it no batch axis."
        )
    table = arguments.saturated_int32("page_table", page_table)
    if table.ndim < 1 or table.shape[:-1] != batch:
        raise ValueError(
            f"page_table must be [..., max_pages] with the batch axes {batch} of the new tokens, "
            f"but got the shape {table.shape}. Give each sequence one row of page numbers."
        )
    return checked | {"page_table": table}


def per_sequence(batch: Shape, **given: Any) -> Arrays:
    """As int32, each of the arguments that is not None. A scalar stands for every sequence."""
    checked = {}
    for name, value in given.items():
        if value is None and name in ("new_lengths", "starts"):
            continue
        array = arguments.saturated_int32(name, value)
        if array.ndim:
            fix = "Pass one count for each sequence of this call, and none for each token"
            meaning = "one for each sequence, or be a scalar"
            arguments.require_shape(name, array, batch, meaning, fix)
        checked[name] = jnp.broadcast_to(array, batch)
    return checked


def require_groups(heads: int, key_cache: jax.Array) -> None:
    """GQA needs the same number of query heads for each KV head."""
    key_heads = key_cache.shape[-2]
    if heads % key_heads if key_heads else heads:
        raise ValueError(
            f"The {key_heads} key heads of key_cache, whose shape is {key_cache.shape}, must "
            f"divide the {heads} query heads. Lay the caches out as [..., slots, K, D]."
        )
