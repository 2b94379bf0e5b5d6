"""`cached_attention`: one primitive that splits, rotates and appends, then `decode_attention`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._mechanism import pairing, partitioning
from jaxkern._mechanism.declaration import Arrays, Attributes, Implementation, Launch, Pass, Shaped
from jaxkern._numerics import wide_dtype
from jaxkern._ops.common import arguments, rows
from jaxkern._ops.kv_cache import cache_arguments, cache_buffers
from jaxkern._ops.kv_cache.append_kv import (
    IN_PLACE,
    batch_rank,
    declare_writer,
    new_caches,
    written,
)
from jaxkern._ops.kv_cache.decode_attention import decode_attention
from jaxkern._ops.kv_cache.reference import cached_attention as reference
from jaxkern._ops.pointwise import (
    DEFAULT_ROPE_BASE,
    RopeOptions,
    checked_groups,
    checked_qk_norm,
    checked_rotation,
    with_float64,
)

_RESULTS = (*IN_PLACE, "query")
_NORMS = ("query_norm_scale", "key_norm_scale")


def _uncovered(operands: Shaped, options: reference.Options) -> str | None:
    shape = operands["qkv"].shape
    return (
        cache_buffers.uncovered(operands, "qkv")
        or cache_buffers.head_too_large(operands)
        or rows.too_long(math.prod(shape[:-2]), math.prod(shape[-2:]))
    )


def _attributes(options: reference.Options) -> Attributes:
    norm = {} if options.norm_epsilon is None else {"norm_epsilon": options.norm_epsilon}
    return rows.attributes(options.rotation) | norm


def _adapt(launch: Launch, operands: Arrays, wanted: Shaped, options: reference.Options) -> Arrays:
    flat = reference.flatten(operands)
    qkv, (key_heads, sharing, head_size) = flat["qkv"], wanted["query"].shape[-3:]
    if qkv.shape[2] == 1:
        flat["qkv"] = qkv.squeeze(2)
    query = jax.ShapeDtypeStruct((*qkv.shape[:2], key_heads * sharing, head_size), qkv.dtype)
    return cache_buffers.launch_in_place(with_float64(launch), flat, wanted, query=query)


_operation_for = declare_writer(
    {"qkv": "groups features", "positions": "", "query": "key_heads sharing head_size"},
    {"frequencies": "pairs", "frequencies_low": "pairs", "query_heads": "key_heads sharing"}
    | dict.fromkeys(_NORMS, "head_size"),
    name="inference.cached_attention",
    forward=Pass("jaxkern_rope_append_kv", reference.forward, aliases=IN_PLACE, adapter=_adapt),
    groups={"groups": "key_heads"},
    results=lambda operands, options: new_caches(operands) | {"query": operands["qkv"].dtype},
    required=_RESULTS,
    uncovered=_uncovered,
    attributes=_attributes,
)


def _require_equal_heads(operands: Arrays) -> None:
    sizes = [x.shape[-1] for name, x in operands.items() if name.endswith("_cache")]
    if sizes != sizes[:1] * 2:
        raise ValueError(
            f"cached_attention needs a value_cache with the head size of key_cache, but the caches "
            f"have {sizes}. For other sizes or a latent cache, call append_kv and decode_attention."
        )


def _positions(value: Any, tokens: tuple[int, ...]) -> jax.Array:
    value = arguments.saturated_int32("positions", value)
    return jnp.broadcast_to(arguments.broadcastable("positions", value, tokens, "[..., T]"), tokens)


def _lengths_after(operands: Arrays, tokens: int) -> jax.Array:
    """Negative, and so out of range, if the past was. A sum that wraps is negative too."""
    past = operands["past_lengths"]
    new = partitioning.split_like(jnp.asarray(operands.get("new_lengths", tokens)), past)
    # On Explicit axes, `where` would refuse an unsplit `past` beside a split `new`.
    return past + new * (past >= 0).astype(past.dtype)


def cached_attention(
    qkv: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike,
    past_lengths: ArrayLike,
    *,
    heads: int,
    groups: int = 1,
    rotary_dim: int = 0,
    rope_base: float = DEFAULT_ROPE_BASE,
    rope_frequencies: ArrayLike | None = None,
    rope_interleaved: bool = False,
    positions: ArrayLike | None = None,
    query_norm_scale: ArrayLike | None = None,
    key_norm_scale: ArrayLike | None = None,
    norm_epsilon: float = 1e-6,
    new_lengths: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    page_table: ArrayLike | None = None,
    packed: bool = False,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    new_mask: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    batch_invariant: bool = False,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A layer's attention over its KV cache, for prefill, chunked prefill or a decode step.

    It splits `qkv`, applies any QK norm and `rope` to the queries and keys, and then does what
    `append_kv` and `decode_attention` do, with their layouts, limits and treatment of what is out
    of range. Derivatives are plain JAX, and do not pass through an fp8 cache.

    Args:
        qkv: `[..., T, (H + 2K) * D]`, in the dtype of the caches unless they are fp8. They give
            `K` and `D`. By default it holds all query heads, then the keys', then the values'.
        key_cache: `[..., capacity, K, D]`, or `[pages, page_size, K, D]` beside `page_table`.
        value_cache: With the shape and dtype of `key_cache`.
        past_lengths: `[...]` or a scalar. The slot of each sequence's first new token.
        heads: `H`, a multiple of `K`.
        groups: As in `rope_qkv`, `qkv` has this many pieces, each with its share of all three.
        rotary_dim: How many of each head's leading features are rotated. It must be even. With 0,
            none is, and the `rope_` options are refused.
        rope_base: `rope`'s `base`.
        rope_frequencies: `rope`'s `frequencies`, `[rotary_dim / 2]`.
        rope_interleaved: `rope`'s `interleaved`.
        positions: Integers `[..., T]` for `rope`. By default, a token's slot minus `starts`.
        query_norm_scale: `[D]`. Applies `rms_norm` to each query head before `rope` (QK norm).
        key_norm_scale: `[D]`, the same for the keys.
        norm_epsilon: Of both norms.
        new_lengths: `[...]` or a scalar. Tokens from this index on are not written, and give 0.
        starts: `[...]` or a scalar. Slots before this one are left padding.
        page_table: `[..., max_pages]`. Slot `s` lies in page `page_table[..., s // page_size]`.
        packed: `qkv` and `out` have no batch axis, as in `decode_attention`.
        key_scale: For an fp8 cache, as in `append_kv`.
        value_scale: Likewise.
        new_mask: `[..., T, T]`, as in `decode_attention`. A tree's `positions` go by depth.
        scale: Multiplies `q.k`; `D ** -0.5` by default. May be traced.
        local_window_size: A sliding window. Masks the slots more than `left` before a query's own.
        softcap: Replaces a scaled score `s` by `softcap * tanh(s / softcap)`.
        alibi_slopes: `[H]`, as in `decode_attention`.
        sinks: `[H]`, as in `decode_attention`.
        batch_invariant: As in `decode_attention`.
        implementation: `"cuda"` for the kernels, `"xla"` for the reference, or None to choose.

    Returns:
        `(out, key_cache, value_cache)`, with `out` as `[..., T, H * D]`.

    Example:
        ```python
        qkv = jax.random.normal(jax.random.key(0), (1, 6, (4 + 2 * 2) * 16))  # H=4, K=2, D=16
        empty = jnp.zeros((1, 8, 2, 16))
        attend = jax.jit(lambda *args: jk.inference.cached_attention(*args, heads=4, rotary_dim=16))

        _, keys, values = attend(qkv[:, :5], empty, empty, 0)  # Prefill five tokens.
        last, keys, values = attend(qkv[:, 5:], keys, values, 5)  # Decode the sixth.
        whole, _, _ = attend(qkv, empty, empty, 0)
        assert jnp.allclose(last, whole[:, 5:], atol=1e-4)
        ```
    """
    implementation = arguments.implementation(implementation)
    qkv = arguments.floats("qkv", qkv)
    arguments.require_axes("qkv", qkv, 2, "[..., T, (H + 2K) * D]")
    batch, tokens = qkv.shape[:-2], qkv.shape[-2]
    operands, layout = cache_arguments.caches(
        key_cache, value_cache, page_table, qkv.shape[:-1], packed
    )
    _require_equal_heads(operands)
    keys = operands["key_cache"]
    key_heads, head_size = keys.shape[-2:]
    cache_arguments.require_dtype("qkv", qkv, keys)
    heads = arguments.count("heads", heads)
    cache_arguments.require_groups(heads, keys)
    shape = (*batch, tokens, (heads + 2 * key_heads) * head_size)
    meaning = f"[..., T, (H + 2K) * D] for heads={heads} and caches of {keys.shape}"
    fix = "Pass the projection's number of query heads, and allocate the caches with its K and D"
    arguments.require_shape("qkv", qkv, shape, meaning, fix)
    groups = checked_groups(groups, heads, key_heads)
    operands["qkv"] = partitioning.unflatten(qkv, -1, (groups, qkv.shape[-1] // groups))
    operands |= cache_arguments.per_sequence(
        layout, past_lengths=past_lengths, new_lengths=new_lengths, starts=starts
    )
    operands |= cache_arguments.scales(operands, batch_rank(layout), key_scale, value_scale)

    rotary_dim = arguments.integer("rotary_dim", rotary_dim)
    rotation, frequencies = checked_rotation(
        head_size, rotary_dim, rope_interleaved, rope_base, rope_frequencies, prefix="rope_"
    )
    if rotary_dim == 0 and (rotation != RopeOptions(0) or positions is not None):
        raise ValueError(
            "rope_base, rope_interleaved and positions need features to rotate, but got "
            f"rotary_dim=0. Pass rotary_dim={head_size} to rotate whole heads, or leave them out."
        )
    shared = {"query_heads": jnp.asarray(np.arange(heads, dtype=np.int32).reshape(key_heads, -1))}
    norms, epsilon = checked_qk_norm(head_size, query_norm_scale, key_norm_scale, norm_epsilon)
    shared |= frequencies | {name: x.astype(wide_dtype(qkv)) for name, x in norms.items()}
    operands |= {k: arguments.with_batch_axes(x, batch_rank(layout)) for k, x in shared.items()}
    if positions is not None:
        operands["positions"] = _positions(positions, qkv.shape[:-1])

    options = reference.Options(rotation, epsilon if norms else None)
    *caches, query = pairing.apply(
        _operation_for(layout), operands, options, implementation, _RESULTS
    )
    new_keys, new_values = map(written, caches)
    out = decode_attention(
        query.reshape(*batch, tokens, heads, head_size),
        new_keys,
        new_values,
        _lengths_after(operands, tokens),
        new_lengths=operands.get("new_lengths"),
        starts=operands.get("starts"),
        page_table=operands.get("page_table"),
        packed=packed,
        key_scale=key_scale,
        value_scale=value_scale,
        new_mask=new_mask,
        scale=scale,
        local_window_size=local_window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        batch_invariant=batch_invariant,
        implementation=implementation,
    )
    return out.reshape(*batch, tokens, heads * head_size), new_keys, new_values
