"""`fp8=True`: what it refuses, and the variant of an operation that it runs.

A weight's blocks serve both orientations, so a reference rounds each weight once, here. The runs of
an activation or a cotangent follow the summed axis, so each GEMM rounds its own.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxkern._mechanism.declaration import Arrays, Body, MeshAxes, Operation, Shaped
from jaxkern._ops.common import arguments
from jaxkern._ops.gemm import kernels
from jaxkern._ops.gemm.reference import e4m3
from jaxkern._ops.quantization import QuantizedWeight

# The reference multiplies codes times scales, which TF32 would round again.
PRECISION = (jax.lax.Precision.HIGHEST,) * 2

_MATRICES = ("rhs", "weight", "weight_in", "weight_in_up", "weight_out")


def checked_fp8(fp8: Any, precision: Any, given: Mapping[str, Any]) -> bool:
    """`given` has the arrays and quantized weights, and any dtype of the result."""
    if not arguments.flag("fp8", fp8):
        return False
    if precision is not None:
        raise ValueError(
            f"fp8 rounds the operands to e4m3 and so takes no precision, but got {precision!r}. "
            "Pass precision=None, or multiply without fp8."
        )
    for name, x in given.items():
        name = name.removesuffix("_up")
        if isinstance(x, QuantizedWeight):
            if x.format != "fp8":
                raise ValueError(
                    f'fp8 takes a QuantizedWeight only in the format "fp8", but {name} is '
                    f'{x.format}. Quantize it with format="fp8", or multiply without fp8.'
                )
        elif getattr(x, "dtype", x) == np.float64:
            raise TypeError(
                f"fp8 takes bfloat16, float16 and float32, but {name} is float64. Use float32, or "
                "multiply without fp8."
            )
    return True


def in_fp8(operation: Operation, operands: Mapping[str, Any]) -> Operation:
    """For options that say `fp8`. A quantized weight keeps its own codes and scales."""
    arrays = (x for x in _MATRICES if isinstance(operands.get(x), jax.Array))
    return _declared(operation, tuple(arrays))


@functools.cache
def _declared(operation: Operation, weights: tuple[str, ...]) -> Operation:
    def rounded(name: str, weight: jax.Array) -> jax.Array:
        is_packed = "halves" in operation.named_axes(name)
        matrix = jax.lax.collapse(weight, weight.ndim - 2) if is_packed else weight
        return e4m3.in_blocks(matrix).reshape(weight.shape)

    def wrap(body: Body) -> Body:
        def run(operands: Arrays, options: Any) -> Arrays:
            return body(operands | {x: rounded(x, operands[x]) for x in weights}, options)

        return run

    exchange = operation.exchange
    assert exchange is not None

    def on_shard(mesh_axes: MeshAxes) -> list[tuple[Body, Body]]:
        return [(wrap(plain), composite) for plain, composite in exchange.bodies(mesh_axes)]

    def uncovered(operands: Shaped, options: Any) -> str | None:
        if not kernels.on_hopper():
            return "the fp8 kernels need a GPU of compute capability 9.0 (Hopper)"
        return operation.uncovered(operands, options)

    forward, backward = (
        dataclasses.replace(x, reference=wrap(x.reference)) for x in operation.passes
    )
    return dataclasses.replace(
        operation,
        forward=forward,
        backward=backward,
        exchange=dataclasses.replace(exchange, bodies=on_shard),
        recomputes=True,  # Without an activation, `linear` keeps no result.
        rounds_cotangents=True,
        uncovered=uncovered,
    )
