"""Quantizing weights, and back, in plain JAX. `formats` has what differs between formats.

weight [..., K, N]     scales, zero_points [..., G, N]     order [..., K]
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._numerics import Arrays, wide_dtype
from jaxkern._ops.quantization.reference import nibbles
from jaxkern._ops.quantization.reference.formats import FORMATS

PER_GROUP = ("scales", "zero_points")


@dataclasses.dataclass(frozen=True)
class Options:
    group_size: int | None
    """None where the groups are equal, so that their size on a device follows from its shapes."""
    dtype: np.dtype
    """Of the weight that is not quantized."""
    format: str = "int8"
    padding: int = 0
    """The rows past `K` in packed values."""


def quantize(operands: Arrays, options: Options) -> Arrays:
    """For a last group that may be short."""
    weight, size = operands["weight"], options.group_size
    assert size is not None
    *leading, rows, columns = weight.shape
    groups = (rows + size - 1) // size
    padded = jnp.pad(weight, [*((0, 0) for _ in leading), (0, groups * size - rows), (0, 0)])
    results = quantize_groups({"weight": padded.reshape(*leading, groups, size, columns)}, options)
    values = results["values"].reshape(padded.shape)[..., :rows, :]
    if FORMATS[options.format].is_packed:
        values = nibbles.pack(values.astype(np.uint8))
    return results | {"values": values}


def quantize_groups(operands: Arrays, options: Options) -> Arrays:
    """For equal groups. Here the weight and the values are `[..., G, K / G, N]`."""
    return FORMATS[options.format].encode(operands["weight"])


def dequantize(operands: Arrays, options: Options) -> Arrays:
    format, values = FORMATS[options.format], operands["values"]
    rows = format.stored_shape(values)[-2] - options.padding
    size = rows_per_group(rows, operands["scales"].shape[-2], options.group_size)
    leaves = {x: jnp.repeat(operands[x], size, axis=-2) for x in PER_GROUP if x in operands}
    leaves["values"] = nibbles.unpack(values) if format.is_packed else values
    weight = format.decode({k: x[..., :rows, :] for k, x in leaves.items()}, wide_dtype(options))
    return {"weight": in_order(weight, operands)}


def in_order(stored: jax.Array, leaves: Arrays) -> jax.Array:
    """A weight, from its rows as they are stored."""
    if "order" not in leaves:
        return stored
    return jnp.take_along_axis(stored, jnp.argsort(leaves["order"])[..., None], axis=-2)


def with_equal_groups(
    operands: Arrays, options: Any, mesh_axes: tuple[str, ...]
) -> tuple[Arrays, Any]:
    """For one device's rows of `values`. Unequal groups, which come with all their scales, are cut
    so small that none straddles two devices."""
    if (group_size := options.group_size) is None:
        return operands, options
    rows = FORMATS[options.format].stored_shape(operands["values"])[-2]
    starts = jnp.arange(0, rows, math.gcd(rows, group_size), np.int32)
    groups = (jax.lax.axis_index(mesh_axes) * rows + starts) // group_size
    cut = {
        x: jnp.take(operands[x], groups, axis=-2, mode="clip") for x in PER_GROUP if x in operands
    }
    return operands | cut, dataclasses.replace(options, group_size=None)


def rows_per_group(rows: int, groups: int, group_size: int | None) -> int:
    return rows // max(groups, 1) if group_size is None else group_size
