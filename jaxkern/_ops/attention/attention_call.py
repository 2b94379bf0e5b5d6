"""What attention shares across its layouts: the declaration, and the way from options to a call."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import (
    GRAD,
    Adapter,
    Arrays,
    Implementation,
    Operation,
    Pass,
    Shaped,
)
from jaxkern._numerics import wide_dtype
from jaxkern._ops.attention import attention_buffers, attention_checkpoint, mask_blocks
from jaxkern._ops.attention.mask_blocks import BlockMask
from jaxkern._ops.attention.reference.attention import Options
from jaxkern._ops.common import arguments
from jaxkern._ops.common import attention_arguments as check
from jaxkern._ops.common.matmul import exceeds_tf32

Reference = Callable[[Arrays, Options], Arrays]

# The arrays that are batch-first in every layout.
_SHARED_AXES = {
    "scale": "",
    "query_offset": "",
    "window_left": "",
    "window_right": "",
    "bias": "heads queries keys",
    "mask": "heads queries keys",
    "mask_blocks": "heads query_blocks key_blocks",
    "mask_bits": "partial_blocks squares_down squares_across square_rows",
    "query_lengths": "",
    "key_lengths": "",
    "query_segments": "queries",
    "key_segments": "keys",
    "alibi_slopes": "heads",
    "sinks": "heads",
    "dropout_seeds": "heads words",
}
_ROW_AXES = dict.fromkeys(("residual", "residual_low", "scale_grad"), "queries heads")


def declare(
    name: str,
    forward: Reference,
    backward: Reference,
    adapter: Adapter,
    *,
    inputs: Mapping[str, str],
    out: str,
    batch_axis: str = "",
    groups: Mapping[str, str] | None = None,
    further_axes: Mapping[str, str] | None = None,
) -> Operation:
    """Attention over `inputs` of these axes. `batch_axis` names one that is not leading in them."""

    def batch_first(axes: Mapping[str, str]) -> dict[str, str]:
        return {array: f"{batch_axis} {own}" for array, own in axes.items()}

    operation = Operation(
        name=name,
        forward=Pass("jaxkern_attention_forward", forward, adapter=adapter),
        backward=Pass("jaxkern_attention_backward", backward, adapter=adapter),
        axes={
            **inputs,
            **batch_first(_SHARED_AXES),
            **dict.fromkeys(("out", "out_low"), out),
            **batch_first(_ROW_AXES),
            **(further_axes or {}),
        },
        independent={"heads", *batch_axis.split()},
        groups=groups or {},
        broadcast={"bias", "mask", "mask_blocks", "mask_bits"},
        results=_results,
        saved=_saved,
        checkpoint_names=attention_checkpoint.NAMES,
        required={"out", "residual", "out_grad", *(array + GRAD for array in inputs)},
        uncovered=attention_buffers.uncovered,
        attributes=_attributes,
    )
    return primitive.register(operation)


def _results(operands: Shaped, options: Options) -> dict[str, Any]:
    """The output and the log-sum-exp (LSE, the buffer `residual`), each with its rounding error.

    The backward pass subtracts from both, so it needs the errors. bfloat16 has the range for the
    output's, which float16 lacks.
    """
    query = operands["qkv" if "qkv" in operands else "query"]
    out_low = {"out_low": jnp.bfloat16} if query.dtype.itemsize == 2 else {}
    lse = dict.fromkeys(("residual", "residual_low"), wide_dtype(query))
    return {"out": query.dtype, **out_low, **lse}


def _saved(operands: Shaped, options: Options) -> set[str]:
    return {*operands, *_results(operands, options)}


def _attributes(options: Options) -> dict[str, bool | int | float]:
    left, right = options.window or (None, None)
    values = {
        "is_causal": options.is_causal,
        "scale": options.scale,
        "query_offset": options.query_offset,
        "window_left": left,
        "window_right": right,
        "softcap": options.softcap,
        "dropout_rate": options.dropout_rate or None,
        "reproducible": options.reproducible or None,
        "highest_precision": exceeds_tf32(options.precision) or None,
    }
    return {name: value for name, value in values.items() if value is not None}


def attend(
    operation: Operation,
    inputs: Arrays,
    query: Any,
    keys: int,
    /,
    *,
    bias: ArrayLike | None = None,
    mask: ArrayLike | BlockMask | None = None,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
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
) -> tuple[jax.Array, jax.Array | None]:
    """Checks the options, and gives the output and, if it is asked for, the LSE.

    `query` has the dtype of the checked `inputs` and the shape `[..., T, H, D]`.
    """
    implementation = arguments.implementation(implementation)
    return_residual = arguments.flag("return_residual", return_residual)
    operands = dict(inputs)
    batch, (queries, heads, _) = query.shape[:-3], query.shape[-3:]

    scale = check.scale(check.default_scale(query) if scale is None else scale, query)
    query_offset = check.query_offset(query_offset, batch)
    window, traced_sides = check.traced_window(local_window_size, batch)
    options = Options(
        scale=scale if isinstance(scale, float) else None,
        query_offset=query_offset if isinstance(query_offset, int) else None,
        is_causal=arguments.flag("is_causal", is_causal),
        window=window,
        softcap=arguments.softcap(softcap),
        dropout_rate=check.dropout_rate(dropout_rate),
        precision=arguments.precision(precision, query.dtype),
        reproducible=arguments.flag("reproducible", reproducible),
    )
    if not isinstance(scale, float):
        operands["scale"] = scale
    if not isinstance(query_offset, int):
        operands["query_offset"] = query_offset
    operands |= traced_sides

    scores = (*batch, heads, queries, keys)
    if isinstance(mask, BlockMask):
        operands |= check.bias_and_mask(bias, None, scores)
        operands |= mask_blocks.checked_operands(mask, scores)
    else:
        operands |= check.bias_and_mask(bias, mask, scores)
    if query_seq_lengths is not None:
        operands["query_lengths"] = check.lengths("query_seq_lengths", query_seq_lengths, batch)
    if key_value_seq_lengths is not None:
        name = "key_value_seq_lengths"
        operands["key_lengths"] = check.lengths(name, key_value_seq_lengths, batch)
    if segment_ids is not None:
        operands |= check.segments(segment_ids, batch, queries, keys)
    for name, value in (("alibi_slopes", alibi_slopes), ("sinks", sinks)):
        if value is not None:
            # Widened before it is expanded, so that its gradient is summed in the wide type.
            operands[name] = check.per_head(name, value, batch, heads).astype(wide_dtype(query))
    if isinstance(mask, BlockMask):
        absent = jnp.full((1,) * len(batch) + (heads,), -jnp.inf, wide_dtype(query))
        operands["sinks"] = mask_blocks.nan_if_out_of_room(operands, operands.get("sinks", absent))
    shared = arguments.flag("broadcast_dropout", broadcast_dropout)
    operands |= check.dropout_seeds(dropout_rng, options.dropout_rate, shared, batch, heads)

    out, lse = pairing.apply(operation, operands, options, implementation, ("out", "residual"))
    return out, lse if return_residual else None
