"""Adapts one device's arrays to the norms' backward custom call, and its results back.

The kernel sums the weights' gradients over groups of adjacent rows, and writes one row of each
gradient for every group. Where that is the shape wanted, nothing is added around the call.
"""

import math
from typing import Any

import jax

from jaxkern import _extension
from jaxkern._mechanism.declaration import Arrays, Launch, Shape, Shaped
from jaxkern._ops.common import rows

_WEIGHT_GRADS = ("scale_grad", "bias_grad", "input_bias_grad")
_WEIGHTS = ("scale", *_WEIGHT_GRADS)
# A group's sums and workspace take the bytes of about this many 16-bit rows.
_FEWEST_ROWS = 16


def workspace(buffers: Shaped) -> int:
    *leading, width = buffers["x_grad"].shape
    groups = rows.groups(buffers, _WEIGHTS, tuple(leading))
    rows_per_group = math.prod(leading) // groups
    itemsize = buffers["variance"].dtype.itemsize
    return _extension.kernels.norm_backward_workspace(groups, rows_per_group, width, itemsize)


def adapt(launch: Launch, operands: Arrays, wanted: Shaped, options: Any) -> Arrays:
    """Transposes the rows if those that share their weights lie apart, as a head's do."""
    leading, arrays = wanted["x_grad"].shape[:-1], {**operands, **wanted}
    varying = rows.varying_axes(arrays, _WEIGHTS, len(leading))
    groups = rows.groups(arrays, _WEIGHTS, leading)
    are_adjacent = groups == math.prod(leading[axis] for axis in varying)
    if are_adjacent or math.prod(leading) >= _FEWEST_ROWS * groups:
        return _sum_groups(launch, operands, wanted)

    order = [*varying, *(axis for axis in range(len(leading)) if axis not in varying)]
    back = [order.index(axis) for axis in range(len(leading))]

    def transpose(x: jax.Array, order: list[int]) -> jax.Array:
        return x.transpose(*order, *range(len(order), x.ndim))

    def transposed(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*(x.shape[axis] for axis in order), x.shape[-1]), x.dtype)

    results = _sum_groups(
        launch,
        {name: transpose(x, order) for name, x in operands.items()},
        {name: transposed(x) for name, x in wanted.items()},
    )
    return {name: transpose(x, back) for name, x in results.items()}


def _sum_groups(launch: Launch, operands: Arrays, wanted: Shaped) -> Arrays:
    """Finishes, in the wide dtype, the gradient of each weight that several groups share."""
    *leading, width = wanted["x_grad"].shape
    rank = max(rows.varying_axes({**operands, **wanted}, _WEIGHTS, len(leading)), default=-1) + 1
    shape: Shape = (*leading[:rank], *(1 for _ in leading[rank:]), width)
    shared = [name for name in _WEIGHT_GRADS if name in wanted and wanted[name].shape != shape]
    partial_sums = jax.ShapeDtypeStruct(shape, operands["variance"].dtype)
    results = launch(operands, {**wanted, **dict.fromkeys(shared, partial_sums)})
    for name in shared:
        axes = tuple(axis for axis in range(rank) if wanted[name].shape[axis] == 1)
        results[name] = results[name].sum(axes, keepdims=True).astype(wanted[name].dtype)
    return {name: results[name] for name in wanted}
