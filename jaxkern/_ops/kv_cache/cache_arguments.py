"""Checks that KV caches, page tables and lengths fit each other and the new tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._mechanism.declaration import Arrays, Shape
from jaxkern._ops.common import arguments
from jaxkern._ops.kv_cache.reference import cache


class Layout(NamedTuple):
    """Where a call has its tokens and sequences."""

    batch: Shape
    """The axes before the tokens', of which packed tokens have none."""
    sequences: Shape
    is_packed: bool
    is_paged: bool


def caches(
    key_cache: Any, value_cache: Any, page_table: Any, tokens: Shape, packed: Any
) -> tuple[Arrays, Layout]:
    """The caches and any table, for new tokens of these axes: the batch's, and their own."""
    checked = {"key_cache": _cache("key_cache", key_cache)}
    keys, batch = checked["key_cache"], tokens[:-1]
    if value_cache is not None:
        values = checked["value_cache"] = _cache("value_cache", value_cache)
        arguments.require_dtype("value_cache", values, "key_cache", keys)
        shape = (*keys.shape[:-1], *(values.shape or keys.shape)[-1:])
        meaning, fix = "that of key_cache but for the head size", "Allocate both caches alike"
        arguments.require_shape("value_cache", values, shape, meaning, fix)
    if (packed := arguments.flag("packed", packed)) and batch:
        raise ValueError(
            f"With packed=True the new tokens have no batch axis, but they have {batch}. "
            "Concatenate the sequences' tokens, and pass their counts as new_lengths."
        )
    wanted = "one axis of sequences" if packed else f"the batch axes {batch} of the new tokens"

    def fits(sequences: Shape) -> bool:
        return len(sequences) == 1 if packed else sequences == batch

    if page_table is None:
        if keys.ndim < 3 or not fits(keys.shape[:-3]):
            raise ValueError(
                f"key_cache must be [..., capacity, K, D] with {wanted}, but got the shape "
                f"{keys.shape}. For caches of pages, pass page_table."
            )
        return checked, Layout(batch, keys.shape[:-3], packed, is_paged=False)
    if keys.ndim != 4:
        raise ValueError(
            f"Beside page_table, key_cache must be [pages, page_size, K, D], but got the shape "
            f"{keys.shape}. All sequences share its pages, so give it no batch axis."
        )
    table = arguments.saturated_int32("page_table", page_table)
    if table.ndim < 1 or not fits(table.shape[:-1]):
        raise ValueError(
            f"page_table must be [..., max_pages] with {wanted}, but got the shape {table.shape}. "
            "Give each sequence one row of page numbers."
        )
    return checked | {"page_table": table}, Layout(batch, table.shape[:-1], packed, is_paged=True)


def _cache(name: str, value: Any) -> jax.Array:
    value = arguments.array(name, value)
    if value.dtype not in (cache.FP8, *arguments.FLOATS.values()):
        raise TypeError(
            f"{name} must be bfloat16, float16, float32, float64 or float8_e4m3fn, but got "
            f"{value.dtype}. Convert it with .astype."
        )
    return jnp.asarray(value)


def require_dtype(name: str, tokens: jax.Array, key_cache: jax.Array) -> None:
    """An fp8 cache serves tokens of any dtype."""
    if key_cache.dtype != cache.FP8:
        arguments.require_dtype(name, tokens, "key_cache", key_cache)


def scales(operands: Arrays, batch_rank: int, key_scale: Any, value_scale: Any) -> Arrays:
    """Those that are given, with a number for each KV head."""
    keys, checked = operands["key_cache"], {}
    for name, value in zip(cache.SCALES, (key_scale, value_scale), strict=True):
        if value is None:
            continue
        if keys.dtype != cache.FP8:
            raise ValueError(
                f"{name} needs float8_e4m3fn caches, but they are {keys.dtype}. Allocate them in "
                "that dtype, or leave it out."
            )
        if name == "value_scale" and "value_cache" not in operands:
            raise ValueError(
                "value_scale needs a value_cache, but a latent cache's values are its keys. Pass "
                "key_scale alone."
            )
        scale, shape = arguments.reals(name, value).astype(np.float32), keys.shape[-2:-1]
        if scale.ndim:
            fix = "Inside shard_map, split the scales like the heads"
            arguments.require_shape(name, scale, shape, "one for each KV head, or be a scalar", fix)
        checked[name] = arguments.with_batch_axes(jnp.broadcast_to(scale, shape), batch_rank)
    return checked


def per_sequence(layout: Layout, **given: Any) -> Arrays:
    """As int32, each of the arguments that is not None. A scalar stands for every sequence."""
    if layout.is_packed and given["new_lengths"] is None:
        raise ValueError(
            "packed=True needs new_lengths, but got None. Pass how many of the tokens each "
            "sequence owns."
        )
    checked = {}
    for name, value in given.items():
        if value is None and name in ("new_lengths", "starts"):
            continue
        array = arguments.saturated_int32(name, value)
        if array.ndim:
            fix = "Pass one count for each sequence of this call, and none for each token"
            meaning = "one for each sequence, or be a scalar"
            arguments.require_shape(name, array, layout.sequences, meaning, fix)
        checked[name] = jnp.broadcast_to(array, layout.sequences)
    return checked


def require_groups(heads: int, key_cache: jax.Array) -> None:
    """GQA needs the same number of query heads for each KV head."""
    key_heads = key_cache.shape[-2]
    if heads % key_heads if key_heads else heads:
        raise ValueError(
            f"The {key_heads} key heads of key_cache, whose shape is {key_cache.shape}, must "
            f"divide the {heads} query heads. Lay the caches out as [..., slots, K, D]."
        )
