"""`decode_attention`: the public function and the declaration of its primitive."""

import functools
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import Arrays, Implementation, Operation, Pass
from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import arguments
from jaxkern._ops.common import attention_arguments as check
from jaxkern._ops.kv_cache import cache_arguments, cache_buffers, decode_buffers, prefill
from jaxkern._ops.kv_cache.cache_arguments import Layout
from jaxkern._ops.kv_cache.reference import cache
from jaxkern._ops.kv_cache.reference import decode_attention as reference

_SHARED = {"scale": "", "alibi_slopes": "heads", "sinks": "heads"}
_SHARED |= dict.fromkeys(cache.SCALES, "key_heads")


@functools.cache
def _declare(
    is_paged: bool, is_packed: bool, batch_invariant: bool, latent: int | None
) -> Operation:
    """`latent` is the value size of a latent cache."""
    sequences = "sequences" * is_packed
    workspace = functools.partial(decode_buffers.workspace, batch_invariant=batch_invariant)
    # The caches come first, so that it is the queries that move if their shardings differ.
    return Operation(
        name="decode_attention",
        forward=Pass(
            "jaxkern_decode_attention", reference.forward, workspace, adapter=decode_buffers.adapt
        ),
        axes=cache_buffers.cache_axes("pages" if is_paged else sequences)
        | {"query": "tokens heads head_size", "out": "tokens heads value_size"}
        | dict.fromkeys(("lengths", "new_lengths", "starts"), sequences)
        | {"page_table": f"{sequences} table_pages", "new_mask": "tokens new_slots"}
        | {**_SHARED, "residual": "tokens heads"},
        fixed_sizes={} if latent is None else {"value_size": latent},
        independent={"heads"},
        groups={"key_heads": "heads"},
        broadcast={*_SHARED, *(cache.CACHES if is_paged else ())},
        results=lambda x, _: {"out": x["query"].dtype, "residual": wide_dtype(x["query"])},
        required={"out"},
        uncovered=decode_buffers.uncovered,
        attributes=decode_buffers.attributes,
        kernels=[prefill.PREFILL],
    )


primitive.register(_declare(False, False, False, None))


def _value_size(operands: Arrays, value_size: Any, scale: Any) -> int:
    head_size = operands["key_cache"].shape[-1]
    if ("value_cache" in operands) == (value_size is not None):
        raise ValueError(
            "Exactly one of value_cache and value_size must be given. For a latent cache, pass "
            "value_cache=None and the number of leading features that are the values."
        )
    if value_size is None:
        return operands["value_cache"].shape[-1]
    if arguments.count("value_size", value_size) > head_size:
        raise ValueError(
            f"value_size must be at most the latent cache's {head_size} features, but got "
            f"{value_size}. Pass the model's kv_lora_rank."
        )
    if scale is None:
        raise ValueError(
            "A latent cache needs scale, since its size is not the model's head size. Pass the "
            "scale of the model's own heads, such as (qk_nope_head_dim + qk_rope_head_dim) ** -0.5."
        )
    return int(value_size)


def _new_mask(value: Any, layout: Layout, tokens: int) -> jax.Array:
    if layout.is_packed:
        raise ValueError(
            "new_mask does not combine with packed=True. Verify drafts in a call of their own, "
            "with a batch axis."
        )
    if tokens > decode_buffers.MAX_MASKED_TOKENS:
        raise ValueError(
            f"new_mask takes up to {decode_buffers.MAX_MASKED_TOKENS} new tokens, but got "
            f"{tokens}. Pass a smaller tree."
        )
    shape = (*layout.batch, tokens, tokens)
    mask = arguments.booleans("new_mask", value)
    return jnp.broadcast_to(arguments.broadcastable("new_mask", mask, shape, "[..., T, T]"), shape)


@overload
def decode_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    lengths: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    **options: Any,
) -> jax.Array: ...


@overload
def decode_attention(
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    lengths: ArrayLike,
    *,
    return_residual: Literal[True],
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...


def decode_attention(  # type: ignore[misc]  # The overloads abbreviate the options.
    query: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike | None,
    lengths: ArrayLike,
    *,
    new_lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    page_table: ArrayLike | None = None,
    packed: bool = False,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    value_size: int | None = None,
    new_mask: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    batch_invariant: bool = False,
    return_residual: bool = False,
    implementation: Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Causal attention of each sequence's newest tokens over a KV cache that already holds them.

    It serves decode, with a split-KV kernel, and prefill, with those of `dot_product_attention`.
    The cache is contiguous or paged, and may be fp8, as `append_kv` describes. Queries
    and probabilities are never rounded to fp8.

    Query `i` stands at slot `p = lengths - new_lengths + i` and sees the slots from `starts` to
    `p`. Slots and page numbers that no query sees may hold anything. A query that sees nothing
    gives 0. A length that is negative or beyond the capacity, or a page number in use that is out
    of range, gives NaN for that sequence alone.

    The kernels take bfloat16, float16 and float32, head sizes up to 256, or 576 in a latent cache,
    fewer than `2**30` slots in a cache and elements in a slot, and fewer than `2**30` queries and
    `2**34` slots over all sequences. Derivatives are plain JAX.

    Args:
        query: `[..., T, H, D]`, in the dtype of the caches unless they are fp8.
        key_cache: `[..., capacity, K, D]`, or `[pages, page_size, K, D]` beside `page_table`. `K`
            divides `H`, which gives GQA and MQA.
        value_cache: Like `key_cache`, with a head size `E` of its own. None for a latent cache.
        lengths: The slots in use, those of the new tokens included. Integers `[...]` or a scalar,
            and may be traced, like the next two.
        new_lengths: How many of the `T` tokens are real, by default all. The rest see no key.
        starts: The slots before this one are left padding.
        page_table: `[..., max_pages]`. Slot `s` lies in page `page_table[..., s // page_size]`.
        packed: `query` is `[N, H, D]`, and sequence `b` owns the next `new_lengths[b]` tokens. The
            rest are padding, and give 0. A negative count, or a sum above `N`, makes all NaN.
        key_scale: For an fp8 cache: a scalar or `[K]`, by default 1. May be traced.
        value_scale: Likewise.
        value_size: `E` for a latent cache (MLA), whose values are its keys' first `E` features.
        new_mask: Boolean `[..., T, T]`, for `T` up to 64: which new tokens each one sees, in place
            of causality among them, as in a tree of drafts. Not with `packed`. As in plain JAX, a
            value that only this mask hides must be finite.
        scale: Multiplies `q.k`; `D ** -0.5` by default, but required for a latent cache. May be
            traced.
        local_window_size: A sliding window, `(left, right)` or one int for both. Masks the slots
            before `p - left`; `right` has no effect.
        softcap: Replaces a scaled score `s` by `softcap * tanh(s / softcap)`.
        alibi_slopes: `[H]`. Subtracts `alibi_slopes[h] * abs(p - j)` from slot `j`'s score.
        sinks: `[H]`, attention sinks. One more logit in each denominator, with no value.
        batch_invariant: In a program of given shapes, a sequence's bits then depend neither on its
            place nor on the other sequences.
        return_residual: Also return the log-sum-exp (LSE), the log of the softmax denominator.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        The output, `[..., T, H, E]`, in the dtype of `query`. With `return_residual`, a pair of
            that and the LSE, `[..., T, H]`, in float32 or wider.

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
    tokens, heads = query.shape[:-2], query.shape[-2]
    operands, layout = cache_arguments.caches(key_cache, value_cache, page_table, tokens, packed)
    keys, batch = operands["key_cache"], layout.batch
    cache_arguments.require_dtype("query", query, keys)
    shape = (*query.shape[:-1], keys.shape[-1])
    if query.shape != shape:
        raise ValueError(
            f"query must have the shape {shape}, [..., T, H, D] for caches of {keys.shape}, but "
            f"got {query.shape}. Allocate the caches with the head size of the queries."
        )
    cache_arguments.require_groups(heads, keys)
    size = _value_size(operands, value_size, scale)
    operands |= cache_arguments.scales(operands, len(batch), key_scale, value_scale)
    for name in sorted(operands.keys() & cache.CACHES) if layout.is_paged else ():
        operands[name] = arguments.with_batch_axes(operands[name], len(batch))
    operands["query"] = query
    if new_mask is not None:
        operands["new_mask"] = _new_mask(new_mask, layout, tokens[-1])
    operands |= cache_arguments.per_sequence(
        layout, lengths=lengths, new_lengths=new_lengths, starts=starts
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
        batch_invariant=arguments.flag("batch_invariant", batch_invariant),
        value_size=size,
    )
    latent = None if value_size is None else size
    operation = _declare(layout.is_paged, layout.is_packed, options.batch_invariant, latent)
    outputs = ("out", "residual") if return_residual else ("out",)
    out, *lse = pairing.apply(operation, operands, options, implementation, outputs)
    return (out, lse[0]) if return_residual else out
