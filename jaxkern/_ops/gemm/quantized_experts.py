"""Gives an operation on matrices, or stacks of them, the leaves of quantized ones as operands.

The codes keep the weight's name, and the other leaves add their own, as in `rhs_scales`. Each
device dequantizes its own shard inside a pass, so nothing keeps the floats between the passes.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._mechanism import partitioning
from jaxkern._mechanism.declaration import GRAD, Arrays, Body, MeshAxes, Operation, Pass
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

    def dequantized(self, leaves: Arrays) -> jax.Array:
        joined = {k: partitioning.flatten(leaves[k], axis) for k, axis in self.halves.items()}
        weight = reference_dequantize(leaves | joined, self.options)["weight"]
        return weight.reshape(*weight.shape[:-1], 2, weight.shape[-1] // 2) if joined else weight

    def grads(self, leaves: Arrays, grad: jax.Array) -> Arrays:
        """Those of the floating leaves, unsummed, from that of the dequantized weight."""
        batch = grad.shape[: -len(self.axes)]
        full = {k: jnp.broadcast_to(x, batch + x.shape[len(batch) :]) for k, x in leaves.items()}
        wide = self.options.dtype
        floats = {k: x.astype(wide) for k, x in full.items() if jnp.issubdtype(x, jnp.floating)}
        _, pull_back = jax.vjp(lambda floats: self.dequantized(full | floats), floats)
        return {self.operand(k) + GRAD: x for k, x in pull_back(grad.astype(wide))[0].items()}


def _on_leaves(weights: tuple[_Weight, ...], body: Body, operands: Arrays, options: Any) -> Arrays:
    @jax.checkpoint  # Where JAX differentiates this itself, it would keep the floats.
    def run(operands: Arrays) -> Arrays:
        operands = dict(operands)
        leaves = {w: {leaf: operands.pop(w.operand(leaf)) for leaf in w.leaves} for w in weights}
        results = body(operands | {w.name: w.dequantized(x) for w, x in leaves.items()}, options)
        for weight, own in leaves.items():
            if (grad := results.pop(weight.name + GRAD, None)) is not None:
                results |= weight.grads(own, grad)
        return results

    return run(operands)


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
        if not operation.can_split(rows):
            continue
        if weight.options.group_size is None and "order" not in weight.leaves:
            parts = ("groups", "runs") if format.is_packed else ("groups",)
            groups |= {f"{weight.name}_{part}": rows for part in parts}
            granules[rows] = format.run
        else:
            granules[rows] = weight.rows or 1  # A shard would not know its rows' scales.

    wrap = functools.partial(functools.partial, _on_leaves, weights)
    exchange = operation.exchange
    assert exchange is not None

    def on_shard(mesh_axes: MeshAxes) -> list[tuple[Body, Body]]:
        return [(wrap(plain),) * 2 for plain, _ in exchange.bodies(mesh_axes)]

    forward, backward = (Pass(x.name, wrap(x.reference)) for x in operation.passes)
    formats = " or ".join(dict.fromkeys(weight.options.format for weight in weights))
    return dataclasses.replace(
        operation,
        forward=forward,
        backward=backward,
        axes=axes,
        exchange=dataclasses.replace(exchange, bodies=on_shard),
        groups=groups,
        granules=granules,
        broadcast={*operation.broadcast, *(name for own in leaves.values() for name in own)},
        uncovered=lambda operands, options: f"no grouped GEMM kernel reads {formats} weights",
    )


def with_leaves(
    operation: Operation, given: Mapping[str, Any], dtype: np.dtype
) -> tuple[Operation, Arrays]:
    """The operation and its operands, if any of those given are quantized. Such weights are
    dequantized to `dtype`, which is wide, and come with a gate's halves side by side."""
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
