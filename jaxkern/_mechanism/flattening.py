"""Lets a call have several axes where its passes have one.

The arrays are flattened only on each device. Done any earlier, the reshape would gather an array
that is split along the later of those axes.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._mechanism.declaration import Call, Operation, Shape

Run = Callable[..., list[jax.Array]]

_PART = "_part"


@functools.cache
def spread(operation: Operation, **counts: int) -> Operation:
    """The operation with each named axis replaced by that many. No result may have size 1 there."""
    if all(count == 1 for count in counts.values()):
        return operation

    def parts(axes: Any) -> list[str]:
        named = {axis: [f"{axis}{_PART}{i}" for i in range(n)] for axis, n in counts.items()}
        return [part for axis in axes for part in named.get(axis, [axis])]

    return dataclasses.replace(
        operation,
        axes={name: " ".join(parts(axes.split())) for name, axes in operation.axes.items()},
        independent=parts(operation.independent),
        pools=None,
        flat=operation,
    )


def with_one_more(operation: Operation, axis: str) -> Operation:
    """For an operation that spreads no other axis."""
    parts = {x for own in operation.axes.values() for x in own.split() if x.startswith(axis)}
    return spread(operation.flat or operation, **{axis: len(parts) + 1})


def _shapes(call: Call, operands: Sequence[Any]) -> list[tuple[Shape, Shape]]:
    """For each operand, the shape to broadcast it to and the flat shape to give it then."""
    sizes = call.operation.axis_sizes(call.named(operands))
    shapes = []
    for name, operand in call.named(operands).items():
        dimensions = zip(call.operation.all_axes(name, operand.ndim), operand.shape, strict=True)
        runs = []
        for _, run in itertools.groupby(dimensions, lambda x: x[0].partition(_PART)[0]):
            axes, own = zip(*run, strict=True)
            # One axis can be broadcast only as a whole.
            runs.append(own if all(size == 1 for size in own) else [sizes[x] for x in axes])
        shapes.append((tuple(itertools.chain(*runs)), tuple(math.prod(run) for run in runs)))
    return shapes


def flat_shapes(call: Call, operands: Sequence[Any]) -> dict[str, jax.ShapeDtypeStruct]:
    """The operands as the passes will see them."""
    pairs = zip(operands, _shapes(call, operands), strict=True)
    return call.named([jax.ShapeDtypeStruct(flat, x.dtype) for x, (_, flat) in pairs])


def on_flat_arrays(run: Run) -> Run:
    """Extends a function of a call and one device's operands to spread operations."""

    @functools.wraps(run)
    def flattened(call: Call, *operands: jax.Array) -> list[jax.Array]:
        operation, flat = call.operation, call.operation.flat
        if flat is None:
            return run(call, *operands)
        results = []
        for result in call.results:
            lost = len(operation.named_axes(result.name)) - len(flat.named_axes(result.name))
            summed = tuple(dim + lost for dim in result.summed)
            results.append(dataclasses.replace(result, summed=summed))
        pairs = zip(operands, _shapes(call, operands), strict=True)
        values = run(
            dataclasses.replace(call, operation=flat, results=tuple(results)),
            *(jnp.broadcast_to(x, full).reshape(shape) for x, (full, shape) in pairs),
        )
        shapes = call.result_shapes(operands)
        return [value.reshape(x.shape) for value, x in zip(values, shapes, strict=True)]

    return flattened
