"""`decode_attention`: the public function and the declaration of its primitive."""

import math
from typing import Any, Literal, overload

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxkern import _extension
from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import Arrays, Implementation, Launch, Operation, Pass, Shaped
from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import arguments, rows
from jaxkern._ops.common import attention_arguments as check
from jaxkern._ops.kv_cache import cache_arguments, cache_buffers, prefill
from jaxkern._ops.kv_cache.reference import cache
from jaxkern._ops.kv_cache.reference import decode_attention as reference

_SHARED = {"scale": "", "alibi_slopes": "heads", "sinks": "heads"}
# The kernel's smallest KV tile.
_MIN_TILE_SLOTS = 16


def _uncovered(operands: Shaped, options: reference.Options) -> str | None:
    *batch, tokens, heads, _ = operands["query"].shape
    tiles = math.prod(batch) * (cache.capacity(operands) // _MIN_TILE_SLOTS + 1)
    if max(tiles, math.prod(batch) * tokens * heads) >= cache_buffers.TOO_MANY:
        return (
            "the kernels take fewer than 2**34 slots and 2**30 queries in all, but "
            f"query has the shape {operands['query'].shape} and a sequence has "
            f"{cache.capacity(operands)} slots"
        )
    return cache_buffers.uncovered(operands, options) or cache_buffers.head_too_large(operands)


def _workspace(buffers: Shaped) -> int:
    """Room for the partial results of split-KV, until they are combined."""
    batch, tokens, heads, head_size = buffers["query"].shape
    key_heads = buffers["key_cache"].shape[-2]
    return _extension.kernels.decode_workspace(batch, tokens, heads, key_heads, head_size)


def _adapt(launch: Launch, operands: Arrays, wanted: Shaped, options: reference.Options) -> Arrays:
    flat = cache.with_one_batch_axis(operands, operands["lengths"].shape)
    query = flat["query"]
    if prefill.is_prefill(query):
        results = prefill.attend(flat, options)
    else:
        shapes = {"out": query, "residual": jax.ShapeDtypeStruct(query.shape[:-1], np.float32)}
        results = launch(flat, {name: shapes[name] for name in wanted})
    return {name: results[name].reshape(x.shape) for name, x in wanted.items()}


_PASS = Pass("jaxkern_decode_attention", reference.forward, _workspace, adapter=_adapt)


def _declare(is_paged: bool) -> Operation:
    # The caches come first, so that it is the queries that move if their shardings differ.
    operation = Operation(
        name="decode_attention",
        forward=_PASS,
        axes=dict.fromkeys(cache.CACHES, cache_buffers.cache_axes(is_paged))
        | dict.fromkeys(("query", "out"), "tokens heads head_size")
        | dict.fromkeys(("lengths", "new_lengths", "starts"), "")
        | {"page_table": "table_pages", **_SHARED, "residual": "tokens heads"},
        independent={"heads"},
        groups={"key_heads": "heads"},
        broadcast={*_SHARED, *(cache.CACHES if is_paged else ())},
        results=lambda x, _: {"out": x["query"].dtype, "residual": wide_dtype(x["query"])},
        required={"out"},
        uncovered=_uncovered,
        attributes=rows.attributes,
    )
    return primitive.register(operation)


_DECODE = {is_paged: _declare(is_paged) for is_paged in (False, True)}


@overload
def decode_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike,
    lengths: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    **options: Any,
) -> jax.Array: ...


@overload
def decode_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike,
    lengths: ArrayLike,
    *,
    return_residual: Literal[True],
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...


def decode_attention(  # type: ignore[misc]  # The overloads abbreviate the options.
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike,
    lengths: ArrayLike,
    *,
    new_lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    page_table: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    implementation: Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Causal attention of each sequence's newest tokens over a KV cache that already holds them.

    It serves decode, with a split-KV kernel, and prefill, with those of `dot_product_attention`.
    The cache is contiguous or paged, as `append_kv` describes.

    Query `i` stands at slot `p = lengths - new_lengths + i` and sees the slots from `starts` to
    `p`. Slots and page numbers that no query sees may hold anything. A query that sees nothing
    gives 0. A length that is negative or beyond the capacity, or a page number in use that is out
    of range, gives NaN for that sequence alone.

    The kernels take bfloat16, float16 and float32, head sizes up to 256, fewer than `2**30` slots
    in a cache and elements in a slot, and fewer than `2**30` queries and `2**34` slots over all
    sequences. Derivatives are plain JAX.

    Args:
        query: `[..., T, H, D]`, in the dtype of the caches.
        key_cache: `[..., capacity, K, D]`, or `[pages, page_size, K, D]` beside `page_table`. `K`
            divides `H`, which gives GQA and MQA.
        value_cache: With the shape and dtype of `key_cache`.
        lengths: The slots in use, those of the new tokens included. Integers `[...]` or a scalar,
            and may be traced, like the next two.
        new_lengths: How many of the `T` tokens are real, by default all. The rest see no key.
        starts: The slots before this one are left padding.
        page_table: `[..., max_pages]`. Slot `s` lies in page `page_table[..., s // page_size]`.
        scale: Multiplies `q.k`; `D ** -0.5` by default. May be traced.
        local_window_size: A sliding window, `(left, right)` or one int for both. Masks the slots
            before `p - left`; `right` has no effect.
        softcap: Replaces a scaled score `s` by `softcap * tanh(s / softcap)`.
        alibi_slopes: `[H]`. Subtracts `alibi_slopes[h] * (p - j)` from the score of slot `j`.
        sinks: `[H]`, attention sinks. One more logit in each denominator, with no value.
        return_residual: Also return the log-sum-exp (LSE), the log of the softmax denominator.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        The output, with the shape and dtype of `query`. With `return_residual`, a pair of that and
            the LSE, `[..., T, H]`, in float32 or wider.

    Example:
        ```python
        keys, values = jax.random.normal(jax.random.key(0), (2, 2, 16, 2, 32))  # Capacity 16.
        query = jax.random.normal(jax.random.key(1), (2, 1, 4, 32))  # One token a sequence.
        out = jk.decode_attention(query, keys, values, lengths=jnp.array([5, 9]))
        expected = jk.dot_product_attention(query[0], keys[0, :5], values[0, :5])
        assert jnp.allclose(out[0], expected, atol=1e-2)
        ```
    """
    implementation = arguments.implementation(implementation)
    return_residual = arguments.flag("return_residual", return_residual)
    query = arguments.floats("query", query)
    arguments.require_axes("query", query, 3, "[..., T, H, D]")
    batch, heads = query.shape[:-3], query.shape[-2]
    operands = cache_arguments.caches(key_cache, value_cache, page_table, batch)
    keys = operands["key_cache"]
    arguments.require_dtype("query", query, "key_cache", keys)
    shape = (*query.shape[:-1], keys.shape[-1])
    if query.shape != shape:
        raise ValueError(
            f"query must have the shape {shape}, [..., T, H, D] for caches of {keys.shape}, but "
            f"got {query.shape}. Allocate the caches with the head size of the queries."
        )
    cache_arguments.require_groups(heads, keys)
    if is_paged := page_table is not None:
        operands |= {x: arguments.with_batch_axes(operands[x], len(batch)) for x in cache.CACHES}
    operands["query"] = query
    operands |= cache_arguments.per_sequence(
        batch, lengths=lengths, new_lengths=new_lengths, starts=starts
    )

    scale = check.scale(check.default_scale(query) if scale is None else scale, query)
    if not isinstance(scale, float):
        operands["scale"] = scale
    for name, value in (("alibi_slopes", alibi_slopes), ("sinks", sinks)):
        if value is not None:
            operands[name] = check.per_head(name, value, batch, heads).astype(wide_dtype(query))
    options = reference.Options(
        scale=scale if isinstance(scale, float) else None,
        window_left=(check.window(local_window_size) or (None, None))[0],
        softcap=arguments.softcap(softcap),
    )
    outputs = ("out", "residual") if return_residual else ("out",)
    out, *lse = pairing.apply(_DECODE[is_paged], operands, options, implementation, outputs)
    return (out, lse[0]) if return_residual else out
