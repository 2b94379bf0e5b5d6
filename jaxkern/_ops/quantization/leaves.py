"""The leaves of a quantized weight: their checks, and their axes as operands."""

from collections.abc import Mapping
from typing import Any

from jaxkern._ops.common import arguments
from jaxkern._ops.quantization.reference import nibbles
from jaxkern._ops.quantization.reference.formats import FORMATS

_USUAL_GROUP_SIZE = 128


def count_groups(rows: int, group_size: int) -> int:
    return (rows + group_size - 1) // group_size


def checked_group_size(value: Any, format: str) -> int:
    fixed = FORMATS[format].group_size
    if value is None:
        return fixed or _USUAL_GROUP_SIZE
    if not 1 <= arguments.integer("group_size", value) <= arguments.INT32_MAX:
        raise ValueError(
            f"group_size must lie in [1, 2**31), but got {value}. Pass the number of rows that "
            "share a scale, or K for one scale a column."
        )
    if fixed not in (None, value):
        raise ValueError(
            f"group_size must be {fixed} for {format} weights, but got {value}. Leave it out."
        )
    return int(value)


def check(leaves: Mapping[str, Any], name: str, group_size: int, padding: int) -> None:
    """The dtypes and shapes of leaves in the format of that name."""
    format, values = FORMATS[name], leaves["values"]
    dtypes = {"values": (format.value_dtype,), "scales": format.scale_dtypes}
    dtypes |= {"zero_points": ("uint8",), "order": ("int32",)}
    for leaf, array in leaves.items():
        if not any(array.dtype == dtype for dtype in dtypes[leaf]):
            raise TypeError(
                f"a QuantizedWeight's {leaf} must be {' or '.join(dtypes[leaf])}, but got "
                f"{array.dtype}. Convert them with .astype, or pass another format than {name!r}."
            )
    if format.is_packed and (len(values.shape) < 3 or values.shape[-1] != nibbles.WORDS):
        raise ValueError(
            f"{name} values must be [..., ceil(K / 32), N, 4], but got {values.shape}. Make them "
            "with jaxkern.quantize or an importer, such as QuantizedWeight.from_gptq."
        )
    arguments.require_axes("values", values, 2, "[..., K, N]")

    *leading, stored_rows, columns = format.stored_shape(values)
    rows, width = stored_rows - padding, format.block_columns
    expected = (*leading, count_groups(rows, group_size), count_groups(columns, width))
    layout = "ceil(K / group_size), " + ("N" if width == 1 else f"ceil(N / {width})")
    for leaf in ("scales", "zero_points"):
        if leaf in leaves and leaves[leaf].shape != expected:
            raise ValueError(
                f"{leaf} must be [..., {layout}] = {expected} for values of shape "
                f"{values.shape} and group_size={group_size}, but got {leaves[leaf].shape}. Pass "
                "the group size that the weight was quantized with, and split K only between "
                "groups."
            )
    if "order" in leaves:
        fix = "Give each matrix its own, and split it along with K"
        arguments.require_shape("order", leaves["order"], (*leading, rows), "[..., K]", fix)


def leaf_axes(
    format: str, rows: str = "features", columns: str = "outputs", prefix: str = ""
) -> dict[str, str]:
    """Each leaf's axes in an `Operation`. The prefix tells one weight's own from another's."""
    values = f"{prefix}runs {columns} words" if FORMATS[format].is_packed else f"{rows} {columns}"
    per_group = f"{prefix}groups {columns}"
    axes = {"values": values, "scales": per_group, "zero_points": per_group, "order": rows}
    return {leaf: axes[leaf] for leaf in FORMATS[format].leaves}
