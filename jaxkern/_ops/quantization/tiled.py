"""`quantize` and `dequantize` for the formats other than int8.

The rows are cut into tiles that share neither a group nor a packed run. A tile is then one more
matrix along a batch axis, which devices can split with no communication.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from jaxkern._mechanism import pairing, partitioning
from jaxkern._mechanism.declaration import Arrays, Implementation, Launch, Operation, Shaped
from jaxkern._ops.quantization import blocks
from jaxkern._ops.quantization.leaves import count_groups, leaf_axes
from jaxkern._ops.quantization.quantized_weight import QuantizedWeight
from jaxkern._ops.quantization.reference import nibbles
from jaxkern._ops.quantization.reference.formats import FORMATS
from jaxkern._ops.quantization.reference.quantization import Options, in_order

_WEIGHT = {"weight": "features outputs"}


def _count_tiles(rows: int, group_size: int, format: str) -> int:
    height = math.lcm(group_size, FORMATS[format].run)
    is_tiled = not jax.export.is_symbolic_dim(rows) and rows > 0 and rows % height == 0
    return rows // height if is_tiled else 1


def _capped(group_size: int, rows: int) -> int:
    """The reference fills up the last group, and a group size may be huge."""
    return group_size if jax.export.is_symbolic_dim(rows) else min(group_size, max(rows, 1))


def _cut(x: jax.Array, axis: int, tiles: int) -> jax.Array:
    return partitioning.unflatten(x, axis, (tiles, x.shape[axis] // tiles))


@functools.cache
def _quantizing(operation: Operation, options: Options, rows: int) -> Operation:
    assert options.group_size is not None
    format = FORMATS[options.format]
    dtypes = {"values": format.value_dtype, "scales": format.scale_dtype(options.dtype)}
    dtypes |= {"zero_points": "uint8"} if "zero_points" in format.leaves else {}
    sizes = {"groups": count_groups(rows, options.group_size)}
    if format.is_packed:
        sizes |= {"runs": count_groups(rows, format.run), "words": nibbles.WORDS}
    return dataclasses.replace(
        operation,
        axes=_WEIGHT | leaf_axes(options.format),
        fixed_sizes=sizes,
        granules={"outputs": format.block_columns},
        results=lambda operands, options: dtypes,
        required=set(dtypes),
    )


def quantize(
    operation: Operation,
    weight: jax.Array,
    group_size: int,
    format: Any,
    implementation: Implementation,
) -> QuantizedWeight:
    """`operation` is that of int8, whose primitive this shares."""
    rows, axis = weight.shape[-2], weight.ndim - 2
    tiles = _count_tiles(rows, group_size, format)
    options = Options(_capped(group_size, rows), weight.dtype, format)
    operation = _quantizing(operation, options, rows // tiles)
    names = tuple(operation.results({}, options))
    operands = {"weight": _cut(weight, axis, tiles)}
    results = pairing.apply(operation, operands, options, implementation, names)
    leaves = {k: partitioning.flatten(x, axis) for k, x in zip(names, results, strict=True)}
    if (width := FORMATS[format].block_columns) > 1:
        leaves["scales"] = blocks.per_block(leaves["scales"], width)
    padded_from = None if rows % FORMATS[format].run == 0 else rows
    return QuantizedWeight(
        **leaves, group_size=group_size, dtype=weight.dtype, format=format, rows=padded_from
    )


def _then_ordered(launch: Launch, operands: Arrays, wanted: Shaped, options: Options) -> Arrays:
    leaves = {name: x for name, x in operands.items() if name != "order"}
    return {"weight": in_order(launch(leaves, wanted)["weight"], operands)}


@functools.cache
def dequantizing(operation: Operation, format: str, rows: int) -> Operation:
    """For whole matrices of that many rows, which packed values do not tell."""
    return dataclasses.replace(
        operation,
        forward=dataclasses.replace(operation.forward, adapter=_then_ordered),
        axes=leaf_axes(format) | _WEIGHT,
        fixed_sizes={"features": rows},
        exchange=None,
    )


def dequantize(
    operation: Operation,
    w: QuantizedWeight,
    leaves: Arrays,
    dtype: np.dtype,
    implementation: Implementation,
) -> jax.Array:
    """`operation` is that of int8, whose primitive this shares."""
    rows, axis = w.shape[-2], w.ndim - 2
    tiles = 1 if "order" in leaves else _count_tiles(rows, w.group_size, w.format)
    options = Options(_capped(w.group_size, rows), dtype, w.format, w.padding)
    operation = dequantizing(operation, w.format, rows // tiles)
    operands = {name: _cut(x, axis, tiles) for name, x in leaves.items()}
    (weight,) = pairing.apply(operation, operands, options, implementation, ("weight",))
    return partitioning.flatten(weight, axis)
