"""Gives an operation on matrices, or stacks of them, the leaves of quantized ones as operands.

The codes keep the weight's name, and the other leaves add their own, as in `rhs_scales`. Each
device reads or dequantizes its own shard inside a pass, so nothing keeps floats between passes.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._mechanism import partitioning
from jaxkern._mechanism.declaration import GRAD, Arrays, Body, MeshAxes, Operation, Pass, Shaped
from jaxkern._ops.gemm.quantized_stack import QuantizedStack, floats
from jaxkern._ops.quantization import (
    FORMATS,
    QuantizationOptions,
    QuantizedWeight,
    leaf_axes,
    leaves_as_operands,
    reference_dequantize,
    unequal_group_size,
)


@dataclasses.dataclass(frozen=True)
class _Weight:
    """All that is static about one quantized operand."""

    name: str
    axes: tuple[str, ...]
    """Of the floats: any stack, the rows, perhaps a gate's `halves`, and the columns."""
    leaves: tuple[str, ...]
    rows: int
    options: QuantizationOptions

    def operand(self, leaf: str) -> str:
        return self.name if leaf == "values" else f"{self.name}_{leaf}"

    @property
    def row_axis(self) -> int:
        return -3 if "halves" in self.axes else -2

    @property
    def axes_of_leaves(self) -> dict[str, str]:
        stack, (rows, *columns) = self.axes[: self.row_axis], self.axes[self.row_axis :]
        own = leaf_axes(self.options.format, rows, " ".join(columns), f"{self.name}_")
        return {leaf: " ".join((*stack, own[leaf])) for leaf in self.leaves}

    @property
    def halves(self) -> dict[str, int]:
        """Where each leaf that has that axis has it, counted from the end."""
        named = {leaf: axes.split() for leaf, axes in self.axes_of_leaves.items()}
        return {k: x.index("halves") - len(x) for k, x in named.items() if "halves" in x}

    def shape(self, leaves: Shaped) -> tuple[int, ...]:
        """Of the floats."""
        count = leaves["scales"].ndim + self.row_axis
        leading = jnp.broadcast_shapes(*(x.shape[:count] for x in leaves.values()))
        rows = leaves["values"].shape[count] * FORMATS[self.options.format].run
        return (*leading, rows - self.options.padding, *leaves["scales"].shape[count + 1 :])

    def _joined(self, leaves: Arrays) -> Arrays:
        return leaves | {k: partitioning.flatten(leaves[k], x) for k, x in self.halves.items()}

    def dequantized(self, leaves: Arrays) -> jax.Array:
        weight = reference_dequantize(self._joined(leaves), self.options)["weight"]
        return (
            weight.reshape(*weight.shape[:-1], 2, weight.shape[-1] // 2) if self.halves else weight
        )

    def stack(self, leaves: Arrays, dtype: np.dtype) -> QuantizedStack:
        shape = self.shape(leaves)
        leading = shape[: self.row_axis]
        flat = {
            k: jax.lax.collapse(
                jnp.broadcast_to(x, leading + x.shape[len(leading) :]), 0, len(leading)
            )
            for k, x in self._joined(leaves).items()
        }
        options = dataclasses.replace(self.options, dtype=dtype)
        return QuantizedStack(flat, shape[self.row_axis], shape, options)

    def grads(self, leaves: Arrays, grad: jax.Array) -> Arrays:
        """Those of the floating leaves, unsummed, from that of the dequantized weight."""
        batch = grad.shape[: -len(self.axes)]
        full = {k: jnp.broadcast_to(x, batch + x.shape[len(batch) :]) for k, x in leaves.items()}
        wide = self.options.dtype
        moving = {k: x.astype(wide) for k, x in full.items() if jnp.issubdtype(x, jnp.floating)}
        _, pull_back = jax.vjp(lambda moving: self.dequantized(full | moving), moving)
        return {self.operand(k) + GRAD: x for k, x in pull_back(grad.astype(wide))[0].items()}


def _taken_apart(weights: tuple[_Weight, ...], operands: Any) -> tuple[Any, dict[_Weight, Any]]:
    """The other operands, and each weight's leaves."""
    others = dict(operands)
    return others, {w: {leaf: others.pop(w.operand(leaf)) for leaf in w.leaves} for w in weights}


def _with_leaf_grads(results: Arrays, leaves: dict[_Weight, Arrays]) -> Arrays:
    for weight, own in leaves.items():
        if (grad := results.pop(weight.name + GRAD, None)) is not None:
            results |= weight.grads(own, grad)
    return results


def _reference(weights: tuple[_Weight, ...], body: Body, operands: Arrays, options: Any) -> Arrays:
    @jax.checkpoint  # Where JAX differentiates this itself, it would keep the floats.
    def run(operands: Arrays) -> Arrays:
        others, leaves = _taken_apart(weights, operands)
        results = body(others | {w.name: w.dequantized(x) for w, x in leaves.items()}, options)
        return _with_leaf_grads(results, leaves)

    return run(operands)


def _composite(weights: tuple[_Weight, ...], body: Body, operands: Arrays, options: Any) -> Arrays:
    others, leaves = _taken_apart(weights, operands)
    dtype = others["x" if "x" in others else "lhs"].dtype
    stacks: dict[str, Any] = {w.name: w.stack(own, dtype) for w, own in leaves.items()}
    if "out_grad" in operands and not options.fp8:  # The weight-only kernel does not transpose.
        stacks = {name: floats(stack) for name, stack in stacks.items()}
    return _with_leaf_grads(body(others | stacks, options), leaves)


@functools.cache
def _declared(operation: Operation, weights: tuple[_Weight, ...]) -> Operation:
    leaves = {w.name: {w.operand(k): x for k, x in w.axes_of_leaves.items()} for w in weights}
    axes: dict[str, str] = {}
    for name, own in operation.axes.items():
        axes |= leaves.get(name, {name: own})

    groups: dict[str, str] = {}
    granules: dict[str, int] = {}
    for weight in weights:
        format, rows = FORMATS[weight.options.format], weight.axes[weight.row_axis]
        if operation.rounds_cotangents and operation.can_split(weight.axes[-1]):
            # fp8 kernels take a block's scale from its first column.
            granules[weight.axes[-1]] = format.block_columns
        if not operation.can_split(rows):
            continue
        if weight.options.group_size is None and "order" not in weight.leaves:
            parts = ("groups", "runs") if format.is_packed else ("groups",)
            groups |= {f"{weight.name}_{part}": rows for part in parts}
            granules[rows] = math.lcm(format.run, granules.get(rows, 1))
        else:
            granules[rows] = weight.rows or 1  # A shard would not know its rows' scales.

    plain, composite = (
        functools.partial(functools.partial, f, weights) for f in (_reference, _composite)
    )
    exchange = operation.exchange
    assert exchange is not None

    def on_shard(mesh_axes: MeshAxes) -> list[tuple[Body, Body]]:
        return [(plain(first), composite(second)) for first, second in exchange.bodies(mesh_axes)]

    def uncovered(operands: Shaped, options: Any) -> str | None:
        others, own = _taken_apart(weights, operands)
        shapes = {w.name: jax.ShapeDtypeStruct(w.shape(x), np.float32) for w, x in own.items()}
        return operation.uncovered(others | shapes, options)

    forward, backward = (
        Pass(x.name, plain(x.reference), composite=x.composite and composite(x.composite))
        for x in operation.passes
    )
    return dataclasses.replace(
        operation,
        forward=forward,
        backward=backward,
        axes=axes,
        exchange=dataclasses.replace(exchange, bodies=on_shard),
        groups=groups,
        granules=granules,
        broadcast={*operation.broadcast, *(name for own in leaves.values() for name in own)},
        uncovered=uncovered,
    )


def with_leaves(
    operation: Operation, given: Mapping[str, Any], dtype: np.dtype
) -> tuple[Operation, Arrays]:
    """The operation and its operands, if any of those given are quantized. They come with a
    gate's halves side by side, and the reference dequantizes them to `dtype`, which is wide."""
    weights, operands = [], dict(given)
    for name, w in given.items():
        if not isinstance(w, QuantizedWeight):
            continue
        leaves, (rows, columns) = leaves_as_operands(name, w), w.shape[-2:]
        group_size = unequal_group_size(rows, w.group_size)
        options = QuantizationOptions(group_size, dtype, w.format, w.padding)
        weights.append(_Weight(name, operation.named_axes(name), tuple(leaves), rows, options))
        for leaf, axis in weights[-1].halves.items():
            leaves[leaf] = partitioning.unflatten(leaves[leaf], axis + 1, (2, columns // 2), 1)
        operands |= {weights[-1].operand(leaf): x for leaf, x in leaves.items()}
    return _declared(operation, tuple(weights)) if weights else operation, operands
