"""`quantize` and `dequantize`: the public functions and the declaration of their primitives."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkern._mechanism import pairing, partitioning, primitive
from jaxkern._mechanism.declaration import (
    Arrays,
    Body,
    Exchange,
    Implementation,
    Launch,
    MeshAxes,
    Operation,
    Pass,
    Shaped,
)
from jaxkern._ops.common import arguments, rows
from jaxkern._ops.quantization import tiled
from jaxkern._ops.quantization.leaves import checked_group_size, count_groups, leaf_axes
from jaxkern._ops.quantization.quantized_weight import (
    FormatName,
    QuantizedWeight,
    leaves_as_operands,
)
from jaxkern._ops.quantization.reference import quantization as reference
from jaxkern._ops.quantization.reference.formats import FORMATS

AXES = leaf_axes("int8")
# Devices split the scales of equal groups along with the rows. Otherwise each needs them all.
EQUAL_GROUPS = {"groups": "features"}


def unequal_group_size(features: int, group_size: int) -> int | None:
    """The group size if the last group is shorter than the others, and else None."""
    if jax.export.is_symbolic_dim(features):
        return group_size
    return group_size if features > group_size and features % group_size else None


def _uncovered(operands: Shaped, options: reference.Options) -> str | None:
    if options.dtype == np.float64:
        return "the kernels take 16 or 32 bits, but the weight is float64"
    if "values" in operands:
        return rows.too_long(*FORMATS[options.format].stored_shape(operands["values"])[-2:])
    return rows.too_long(*operands["weight"].shape[-2:])


def attributes(options: Any) -> dict[str, int]:
    return {} if options.group_size is None else {"group_size": options.group_size}


_QUANTIZE = primitive.register(
    Operation(
        name="quantize",
        forward=Pass("jaxkern_quantize", reference.quantize),
        axes={"weight": "features outputs"} | AXES,
        independent={"outputs"},
        results=lambda operands, options: {"values": np.int8, "scales": np.float32},
        required={"values", "scales"},
        uncovered=_uncovered,
        attributes=attributes,
    )
)


@functools.cache
def _quantize_into(groups: int) -> Operation:
    return dataclasses.replace(_QUANTIZE, fixed_sizes={"groups": groups})


def _with_groups_flattened(
    launch: Launch, operands: Arrays, wanted: Shaped, options: Any
) -> Arrays:
    weight = jax.lax.collapse(operands["weight"], -3, -1)
    values = jax.ShapeDtypeStruct(weight.shape, np.int8)
    results = launch({"weight": weight}, {**wanted, "values": values})
    return results | {"values": results["values"].reshape(wanted["values"].shape)}


def _uncovered_groups(operands: Shaped, options: reference.Options) -> str | None:
    *_, groups, size, columns = operands["weight"].shape
    return _uncovered({"weight": jax.ShapeDtypeStruct((groups * size, columns), np.int8)}, options)


# With an axis for the groups, devices can split them.
_QUANTIZE_EQUAL_GROUPS = dataclasses.replace(
    _QUANTIZE,
    forward=Pass("jaxkern_quantize", reference.quantize_groups, adapter=_with_groups_flattened),
    axes=dict.fromkeys(("weight", "values"), "groups rows outputs") | {"scales": AXES["scales"]},
    independent={"groups", "outputs"},
    uncovered=_uncovered_groups,
)


def _dequantize_shard(mesh_axes: MeshAxes) -> list[tuple[Body, Body]]:
    """For a short last group, and rows that these mesh axes split."""

    def plain(operands: Arrays, options: reference.Options) -> Arrays:
        return reference.dequantize(*reference.with_equal_groups(operands, options, mesh_axes))

    def kernel(operands: Arrays, options: reference.Options) -> Arrays:
        own = reference.with_equal_groups(operands, options, mesh_axes)
        return pairing.run_kernel(_DEQUANTIZE, *own, "weight")

    return [(plain, kernel)]


_DEQUANTIZE: Operation = primitive.register(
    Operation(
        name="dequantize",
        forward=Pass("jaxkern_dequantize", reference.dequantize),
        axes=AXES | {"weight": "features outputs"},
        independent={"outputs"},
        exchange=Exchange("features", _dequantize_shard),
        results=lambda operands, options: {"weight": options.dtype},
        uncovered=_uncovered,
        attributes=attributes,
    )
)
_DEQUANTIZE_EQUAL_GROUPS = dataclasses.replace(
    _DEQUANTIZE, independent={"features", "outputs"}, groups=EQUAL_GROUPS, exchange=None
)


def dequantize_on_device(leaves: Arrays, rows: int, options: reference.Options) -> jax.Array:
    """The kernel, for another operation's adapter."""
    operation = tiled.dequantizing(_DEQUANTIZE, options.format, rows)
    return pairing.run_kernel(operation, leaves, options, "weight")["weight"]


def quantize(
    weight: ArrayLike,
    *,
    group_size: int | None = None,
    format: FormatName = "int8",
    implementation: Implementation = None,
) -> QuantizedWeight:
    """Rounds a weight to 8 or 4 bits, with a scale for each group of rows in a column.

    Each `w / scale` goes to the nearest code whose value the dtype holds, with ties to even. There
    is no calibration.

    | `format` | A group's scale |
    |---|---|
    | `"int8"` | `max(abs(w)) / 127`, in float32 |
    | `"int4"` | A 15th of the span of `w` and 0: float32, or for 16 bits rounded up to bfloat16 |
    | `"mxfp4"` | The power of two that puts `max(abs(w))` in `[3.5, 7)`. Codes saturate at 6. |
    | `"fp8"` | `max(abs(w)) / 448` over a block of 128 x 128, in float32 |

    A group that holds a NaN or an infinity gets the codes 0 and dequantizes to NaN. One whose
    scale would be below 1.2e-38, such as a group of zeros, dequantizes to 0; mxfp4 gives it its
    smallest scale.

    The kernels take bfloat16, float16 and float32, with `K` and `N` below 2^30. float64 runs the
    reference, with a `FallbackWarning` on a GPU.

    Sharding needs no communication if each device has whole groups, whole runs of 32 rows in a
    4-bit format, and whole blocks in fp8. Otherwise that axis is gathered.

    Args:
        weight: `[..., K, N]`, as in `x @ weight`. For 4 bits, a symbolic `K` must be a multiple
            of 32.
        group_size: How many rows share a scale, by default 128. It need not divide `K`, and may
            exceed it. mxfp4 fixes it at 32, and fp8 at 128.
        format: One of the table's. `QuantizedWeight` says what the codes stand for.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.

    Returns:
        A `QuantizedWeight` that records the dtype of `weight`.

    Example:
        ```python
        weight = jax.random.normal(jax.random.key(0), (64, 8))
        w = jk.quantize(weight, group_size=32)
        assert w.values.dtype == jnp.int8 and w.scales.shape == (2, 8)
        assert abs(jk.dequantize(w) - weight).max() <= 0.501 * w.scales.max()

        w = jk.quantize(weight, format="int4")
        assert w.shape == (64, 8) and w.values.nbytes == 64 * 8 // 2
        ```
    """
    implementation = arguments.implementation(implementation)
    weight = arguments.floats("weight", weight)
    group_size = checked_group_size(group_size, arguments.choice("format", format, FORMATS))
    arguments.require_axes("weight", weight, 2, "[..., K, N]")
    if format != "int8":
        return tiled.quantize(_QUANTIZE, weight, group_size, format, implementation)
    features = weight.shape[-2]
    groups = count_groups(features, group_size)
    are_equal = features > 0 and unequal_group_size(features, group_size) is None
    options = reference.Options(None if are_equal else group_size, weight.dtype)
    if are_equal:
        sizes = groups, min(features, group_size)
        operation, operand = _QUANTIZE_EQUAL_GROUPS, partitioning.unflatten(weight, -2, sizes)
    else:
        operation, operand = _quantize_into(groups), weight
    operands = {"weight": operand}
    values, scales = pairing.apply(operation, operands, options, implementation, tuple(AXES))
    values = values.reshape(weight.shape)
    return QuantizedWeight(values, scales, group_size=group_size, dtype=weight.dtype)


def dequantize(
    w: QuantizedWeight, dtype: DTypeLike | None = None, *, implementation: Implementation = None
) -> jax.Array:
    """The matrix that a quantized weight stands for, computed in float32 or wider.

    The kernels give bfloat16, float16 or float32, with `K` and `N` below 2^30. float64 runs the
    reference, with a `FallbackWarning` on a GPU.

    Any axis may be sharded with no communication. In formats other than int8, `K` is gathered
    unless each device has whole groups and runs, and the weight has no `order`. So are fp8's
    scales, if they are split along an `N` that is no multiple of 128.

    Args:
        w: The quantized weight, `[..., K, N]`.
        dtype: The result's. By default, the dtype that was quantized.
        implementation: `"cuda"` (kernel or error), `"xla"` (reference), or None to choose.

    Returns:
        `[..., K, N]`.

    Example:
        ```python
        w = jk.quantize(jnp.full((16, 4), 127, jnp.bfloat16))
        assert jk.dequantize(w).dtype == jnp.bfloat16
        assert (jk.dequantize(w, jnp.float32) == 127).all()
        ```
    """
    implementation = arguments.implementation(implementation)
    operands = leaves_as_operands("w", w)
    dtype = arguments.float_dtype("dtype", w.dtype if dtype is None else dtype)
    if w.format != "int8":
        return tiled.dequantize(_DEQUANTIZE, w, operands, dtype, implementation)
    options = reference.Options(unequal_group_size(w.shape[-2], w.group_size), dtype)
    operation = _DEQUANTIZE_EQUAL_GROUPS if options.group_size is None else _DEQUANTIZE
    return pairing.apply(operation, operands, options, implementation, ("weight",))[0]
