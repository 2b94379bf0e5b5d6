"""Quantizing weights to int8, and back, in plain JAX.

weight, values [..., K, N]     scales [..., G, N]
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._numerics import Arrays, wide_dtype

LARGEST_VALUE = 127


@dataclasses.dataclass(frozen=True)
class Options:
    group_size: int | None
    """None where the groups are equal, so that their size on a device follows from its shapes."""
    dtype: np.dtype
    """Of the weight that is not quantized."""


def quantize(operands: Arrays, options: Options) -> Arrays:
    """For a last group that may be short."""
    weight, size = operands["weight"], options.group_size
    assert size is not None
    *leading, rows, columns = weight.shape
    groups = (rows + size - 1) // size
    padded = jnp.pad(weight, [*((0, 0) for _ in leading), (0, groups * size - rows), (0, 0)])
    results = quantize_groups({"weight": padded.reshape(*leading, groups, size, columns)}, options)
    return results | {"values": results["values"].reshape(padded.shape)[..., :rows, :]}


def quantize_groups(operands: Arrays, options: Options) -> Arrays:
    """For equal groups. Here the weight and the values are `[..., G, K / G, N]`."""
    grouped = operands["weight"].astype(wide_dtype(operands["weight"]))
    peaks = abs(grouped).max(-2, initial=0)
    # Not every back end's maximum keeps a NaN.
    peaks = jnp.where(jnp.isnan(grouped).any(-2), jnp.nan, peaks)
    scales = _divide(peaks, LARGEST_VALUE).astype(np.float32)
    scales = jnp.where(scales < np.finfo(np.float32).smallest_normal, 0, scales)

    usable = (scales > 0) & jnp.isfinite(scales)
    levels = jnp.where(usable[..., None, :], jnp.rint(_divide(grouped, scales[..., None, :])), 0)
    return {"values": levels, "scales": scales}


def dequantize(operands: Arrays, options: Options) -> Arrays:
    values, scales = operands["values"], operands["scales"]
    rows, groups = values.shape[-2], scales.shape[-2]
    size = rows_per_group(rows, groups, options.group_size)
    wide = wide_dtype(options)
    scale_of_row = jnp.repeat(scales, size, axis=-2)[..., :rows, :]
    return {"weight": values.astype(wide) * scale_of_row.astype(wide)}


def with_equal_groups(
    operands: Arrays, options: Any, mesh_axes: tuple[str, ...]
) -> tuple[Arrays, Any]:
    """For one device's rows of `values`. Unequal groups, which come with all their scales, are cut
    so small that none straddles two devices."""
    if (group_size := options.group_size) is None:
        return operands, options
    rows = operands["values"].shape[-2]
    starts = jnp.arange(0, rows, math.gcd(rows, group_size), np.int32)
    groups = (jax.lax.axis_index(mesh_axes) * rows + starts) // group_size
    scales = jnp.take(operands["scales"], groups, axis=-2, mode="clip")
    return operands | {"scales": scales}, dataclasses.replace(options, group_size=None)


def rows_per_group(rows: int, groups: int, group_size: int | None) -> int:
    return rows // max(groups, 1) if group_size is None else group_size


def _divide(dividend: jax.Array, divisor: jax.Array | int) -> jax.Array:
    """XLA would multiply by the reciprocal of a broadcast divisor, which moves the ties."""
    full = jnp.broadcast_to(jnp.asarray(divisor, dividend.dtype), dividend.shape)
    return dividend / jax.lax.optimization_barrier(full)
