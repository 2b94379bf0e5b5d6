"""`dot_product_attention`: the public function and the declaration of its primitives."""

from typing import Any, Literal, overload

import jax
from jax.typing import ArrayLike

from jaxkern._mechanism.declaration import Implementation
from jaxkern._ops.attention import attention_buffers, attention_call
from jaxkern._ops.attention.reference import attention as reference
from jaxkern._ops.common import attention_arguments as check

ATTENTION = attention_call.declare(
    "dot_product_attention",
    reference.forward,
    reference.backward,
    attention_buffers.adapt,
    inputs={
        "query": "queries heads head_size",
        "key": "keys key_heads head_size",
        "value": "keys key_heads value_size",
    },
    out="queries heads value_size",
    groups={"key_heads": "heads"},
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
        precision: For float32 inputs, as in `jnp.dot`: TF32 on a GPU, unless `"highest"`.
        reproducible: Make the backward pass give the same bits on every run.

    Returns:
        The output, `[..., T, H, E]`, in the dtype of `query`. With `return_residual`, a pair of
        that and the residual, `[..., T, H]`, in float32 or wider.
    """
    inputs = check.query_key_value(query, key, value)
    out, lse = attention_call.attend(
        ATTENTION,
        inputs,
        inputs["query"],
        inputs["key"].shape[-3],
        bias=bias,
        mask=mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        return_residual=return_residual,
        query_offset=query_offset,
        segment_ids=segment_ids,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
        reproducible=reproducible,
    )
    return out if lse is None else (out, lse)
