"""`dot_product_attention`: the public function and the declaration of its primitives."""

import math
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern import _extension
from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import Implementation, Operation, Pass, Shaped
from jaxkern._ops import arguments
from jaxkern._ops import attention_arguments as check
from jaxkern.reference import attention as reference
from jaxkern.reference.rows import wide_dtype

_MAX_HEAD_SIZE = 256
_HEAD_SIZE_STEP = 8

# Operands that only the reference takes, and the argument behind each.
_REFERENCE_ONLY = {
    "bias": "bias",
    "mask": "mask",
    "query_lengths": "query_seq_lengths",
    "key_lengths": "key_value_seq_lengths",
    "query_segments": "segment_ids",
    "alibi_slopes": "alibi_slopes",
    "sinks": "sinks",
    "dropout_seeds": "dropout",
}


def _uncovered(operands: Shaped, options: reference.Options) -> str | None:
    query, value = operands["query"], operands["value"]
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the kernels take bfloat16 or float16, but the inputs are {query.dtype}"
    for name, size in (("query", query.shape[-1]), ("value", value.shape[-1])):
        if size > _MAX_HEAD_SIZE or size % _HEAD_SIZE_STEP:
            return (
                f"the kernels take head sizes that are multiples of {_HEAD_SIZE_STEP} up to "
                f"{_MAX_HEAD_SIZE}, but {name} has {size}"
            )
    given = {argument: name in operands for name, argument in _REFERENCE_ONLY.items()} | {
        "local_window_size": options.window is not None,
        "softcap": options.softcap is not None,
        "reproducible=True": options.reproducible,
    }
    unsupported = [argument for argument, is_given in given.items() if is_given]
    return f"no kernel takes {' or '.join(unsupported)}" if unsupported else None


def _attributes(options: reference.Options) -> dict[str, bool | int | float]:
    values = {
        "is_causal": options.is_causal,
        "scale": options.scale,
        "query_offset": options.query_offset,
    }
    return {name: value for name, value in values.items() if value is not None}


def _results(operands: Shaped, options: reference.Options) -> dict[str, Any]:
    return {"out": operands["query"].dtype, "residual": wide_dtype(operands["query"])}


def _forward_workspace(operands: Shaped) -> int:
    return _extension.kernels.attention_forward_workspace()


def _backward_workspace(operands: Shaped) -> int:
    *batch, queries, heads, head_size = operands["query"].shape
    keys, key_heads, value_size = operands["value"].shape[-3:]
    return _extension.kernels.attention_backward_workspace(
        math.prod(batch), queries, keys, heads, key_heads, head_size, value_size
    )


_AXES = {
    "query": "queries heads head_size",
    "key": "keys key_heads head_size",
    "value": "keys key_heads value_size",
    "scale": "",
    "query_offset": "",
    "bias": "heads queries keys",
    "mask": "heads queries keys",
    "query_lengths": "",
    "key_lengths": "",
    "query_segments": "queries",
    "key_segments": "keys",
    "alibi_slopes": "heads",
    "sinks": "heads",
    "dropout_seeds": "heads words",
    "out": "queries heads value_size",
    "residual": "queries heads",
    "scale_grad": "queries heads",
}

ATTENTION = primitive.register(
    Operation(
        name="dot_product_attention",
        forward=Pass("jaxkern_attention_forward", reference.forward, _forward_workspace),
        backward=Pass("jaxkern_attention_backward", reference.backward, _backward_workspace),
        axes=_AXES,
        independent={"heads"},
        groups={"key_heads": "heads"},
        broadcast={"bias", "mask", "alibi_slopes", "sinks", "dropout_seeds"},
        results=_results,
        saved=lambda operands, options: _AXES,
        required={"out", "residual", "query_grad", "key_grad", "value_grad", "out_grad"},
        uncovered=_uncovered,
        attributes=_attributes,
    )
)


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Any,
) -> jax.Array: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...


def dot_product_attention(  # type: ignore[misc]  # The overloads abbreviate the options.
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    query_offset: ArrayLike = 0,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    precision: jax.lax.PrecisionLike = None,
    reproducible: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Softmax attention, with the arguments of `jax.nn.dot_product_attention` and more.

    Query `i` stands at position `p = i + query_offset`. It sees key `j` if every option given
    allows it. A query that sees no key gives 0, a residual of `-inf` and zero gradients.

    Args:
        query: `[..., T, H, D]`, with any number of batch axes.
        key: `[..., S, K, D]`, where `K` divides `H`.
        value: `[..., S, K, E]`.
        bias: Added to the scores. Broadcasts to `[..., H, T, S]`; `-inf` hides a key.
        mask: True where a key is visible. Broadcasts to `[..., H, T, S]`.
        scale: Multiplies `q.k`; `D ** -0.5` by default. May be traced.
        is_causal: Hides the keys with `j > p`.
        query_seq_lengths: `[...]`. Queries from this index on see nothing.
        key_value_seq_lengths: `[...]`. Keys from this index on are hidden.
        local_window_size: `(left, right)`, or one int for both. Hides the keys outside
            `p - left <= j <= p + right`.
        implementation: None runs the kernel on an NVIDIA GPU and the reference elsewhere.
            `"xla"` always runs the reference. `"cuda"` runs the kernel or raises.
        return_residual: Also return the log of the softmax denominator.
        query_offset: An int, a traced scalar or `[...]`. `S - T` aligns the last query and key.
        segment_ids: `[..., T]`, or a pair `([..., T], [..., S])`. Only equal ids see each other.
        softcap: Turns a scaled score `s` into `softcap * tanh(s / softcap)`, before the bias.
        alibi_slopes: `[H]`. Subtracts `alibi_slopes[h] * abs(p - j)` from the scores.
        sinks: `[H]`. One more logit in each denominator, with no value.
        dropout_rate: The share of probabilities to drop, in `[0, 1)`.
        dropout_rng: A JAX key, typed or raw.
        broadcast_dropout: Use one dropout pattern for all batch entries and heads.
        precision: For float32 inputs, as in `jnp.dot`.
        reproducible: Make the backward pass give the same bits on every run.

    Returns:
        The output, `[..., T, H, E]`, in the dtype of `query`. With `return_residual`, a pair of
        that and the residual, `[..., T, H]`, in float32 or wider.
    """
    implementation = arguments.implementation(implementation)
    return_residual = arguments.flag("return_residual", return_residual)
    operands = check.query_key_value(query, key, value)
    batch = operands["query"].shape[:-3]
    queries, heads = operands["query"].shape[-3:-1]
    keys = operands["key"].shape[-3]

    scale = check.default_scale(operands["query"]) if scale is None else scale
    scale = check.scale(scale, operands["query"])
    query_offset = check.query_offset(query_offset, batch)
    options = reference.Options(
        scale=scale if isinstance(scale, float) else None,
        query_offset=query_offset if isinstance(query_offset, int) else None,
        is_causal=arguments.flag("is_causal", is_causal),
        window=check.window(local_window_size),
        softcap=arguments.softcap(softcap),
        dropout_rate=check.dropout_rate(dropout_rate),
        precision=arguments.precision(precision, operands["query"].dtype),
        reproducible=arguments.flag("reproducible", reproducible),
    )
    if not isinstance(scale, float):
        operands["scale"] = scale
    if not isinstance(query_offset, int):
        operands["query_offset"] = query_offset

    operands |= check.bias_and_mask(bias, mask, (*batch, heads, queries, keys))
    if query_seq_lengths is not None:
        operands["query_lengths"] = check.lengths("query_seq_lengths", query_seq_lengths, batch)
    if key_value_seq_lengths is not None:
        name = "key_value_seq_lengths"
        operands["key_lengths"] = check.lengths(name, key_value_seq_lengths, batch)
    if segment_ids is not None:
        operands |= check.segments(segment_ids, batch, queries, keys)
    if alibi_slopes is not None:
        operands["alibi_slopes"] = check.per_head("alibi_slopes", alibi_slopes, batch, heads)
    if sinks is not None:
        operands["sinks"] = check.per_head("sinks", sinks, batch, heads)
    shared = arguments.flag("broadcast_dropout", broadcast_dropout)
    operands |= check.dropout_seeds(dropout_rng, options.dropout_rate, shared, batch, heads)

    out, residual = pairing.apply(ATTENTION, operands, options, implementation, ("out", "residual"))
    return (out, residual) if return_residual else out
