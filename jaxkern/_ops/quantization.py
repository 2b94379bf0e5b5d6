"""`quantize` and `dequantize`: the public functions and the declaration of their primitives."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import Arrays, Implementation, Launch, Operation, Pass, Shaped
from jaxkern._ops import arguments, rows
from jaxkern._ops.quantized_weight import (
    QuantizedWeight,
    checked_group_size,
    checked_leaves,
    count_groups,
)
from jaxkern.reference import quantization as reference

AXES = {"values": "features outputs", "scales": "groups outputs"}


def unequal_group_size(features: int, group_size: int) -> int | None:
    """The group size if the last group is shorter than the others, and else None."""
    if jax.export.is_symbolic_dim(features):
        return group_size
    return group_size if features > group_size and features % group_size else None


def with_split_features(operation: Operation) -> Operation:
    """The operation on equal groups, whose rows devices may split."""
    split = dataclasses.replace(
        operation, independent={"features", "outputs"}, groups={"groups": "features"}
    )
    return primitive.register(split)


def _uncovered(operands: Shaped, options: reference.Options) -> str | None:
    if options.dtype == np.float64:
        return "the kernels take 16 or 32 bits, but the weight is float64"
    return rows.too_long(*rows.main(operands).shape[-2:])


def attributes(options: Any) -> dict[str, int]:
    return {} if options.group_size is None else {"group_size": options.group_size}


def _without_groups(launch: Launch, operands: Arrays, wanted: Shaped, options: Any) -> Arrays:
    return launch({"weight": operands["weight"]}, wanted)


_QUANTIZE = primitive.register(
    Operation(
        name="quantize",
        forward=Pass("jaxkern_quantize", reference.quantize, adapter=_without_groups),
        # Every axis of a result takes its size from an operand, which is all that `groups` is for.
        axes={"weight": "features outputs", "groups": "groups"} | AXES,
        independent={"outputs"},
        broadcast={"groups"},
        results=lambda operands, options: {"values": np.int8, "scales": np.float32},
        required={"values", "scales"},
        uncovered=_uncovered,
        attributes=attributes,
    )
)

DEQUANTIZE = primitive.register(
    Operation(
        name="dequantize",
        forward=Pass("jaxkern_dequantize", reference.dequantize),
        axes=AXES | {"weight": "features outputs"},
        independent={"outputs"},
        results=lambda operands, options: {"weight": options.dtype},
        uncovered=_uncovered,
        attributes=attributes,
    )
)
_DEQUANTIZE_EQUAL_GROUPS = with_split_features(DEQUANTIZE)


def quantize(
    weight: ArrayLike, *, group_size: int = 128, implementation: Implementation = None
) -> QuantizedWeight:
    """Rounds a weight to int8, with the scale `max|w| / 127` for each group of rows in a column.

    Ties round to even. A group of zeros gets the scale 0. One that holds a NaN or an infinity gets
    that as its scale, and comes back as NaN.

    Args:
        weight: `[..., K, N]`, as in `x @ weight`.
        group_size: How many rows share a scale. It need not divide `K`.
        implementation: None runs the kernel on an NVIDIA GPU and the reference elsewhere.
            `"xla"` always runs the reference. `"cuda"` runs the kernel or raises.
    """
    implementation = arguments.implementation(implementation)
    weight, group_size = arguments.floats("weight", weight), checked_group_size(group_size)
    arguments.require_axes("weight", weight, 2, "[..., K, N]")
    features = weight.shape[-2]
    groups = jnp.zeros(count_groups(features, group_size), bool)
    operands = {"weight": weight, "groups": arguments.with_batch_axes(groups, weight.ndim - 2)}
    options = reference.Options(unequal_group_size(features, group_size), weight.dtype)
    values, scales = pairing.apply(_QUANTIZE, operands, options, implementation, tuple(AXES))
    return QuantizedWeight(values, scales, group_size=group_size, dtype=weight.dtype)


def dequantize(
    w: QuantizedWeight, dtype: DTypeLike | None = None, *, implementation: Implementation = None
) -> jax.Array:
    """Each value times its group's scale, `[..., K, N]`.

    Args:
        w: The quantized weight.
        dtype: The result's. By default, the dtype that was quantized.
        implementation: As in `quantize`.
    """
    implementation = arguments.implementation(implementation)
    operands = checked_leaves("w", w)
    options = reference.Options(
        unequal_group_size(operands["values"].shape[-2], w.group_size),
        arguments.float_dtype("dtype", w.dtype if dtype is None else dtype),
    )
    operation = _DEQUANTIZE_EQUAL_GROUPS if options.group_size is None else DEQUANTIZE
    return pairing.apply(operation, operands, options, implementation, ("weight",))[0]
