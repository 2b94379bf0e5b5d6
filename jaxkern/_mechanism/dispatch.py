"""Chooses between the kernel and the reference, and runs either on one device's arrays."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxkern import _extension
from jaxkern._mechanism.declaration import Call

_ATTRIBUTE_TYPES: dict[type, type] = {bool: bool, int: np.int64, float: np.float32}


class FallbackWarning(UserWarning):
    """A call on an NVIDIA GPU runs the plain-JAX reference because no kernel can serve it."""

    __module__ = "jaxkern"


def run_reference(call: Call, *operands: jax.Array) -> list[jax.Array]:
    results = call.direction.reference(call.named(operands), call.options)
    return [
        results[result.name].sum(result.summed, keepdims=True).astype(result.dtype)
        if result.summed
        else results[result.name].astype(result.dtype)
        for result in call.results
    ]


def run_kernel(call: Call, *operands: jax.Array) -> list[jax.Array]:
    names = [result.name for result in call.results]
    shapes = call.result_shapes(operands)
    if call.direction.workspace is not None:
        size = call.direction.workspace(call.named(operands))
        names.append("workspace")
        shapes.append(jax.ShapeDtypeStruct((size,), np.uint8))
    attributes = {
        name: _ATTRIBUTE_TYPES[type(value)](value)
        for name, value in call.operation.attributes(call.options).items()
    }
    # Naming the buffers spares absent ones a placeholder, and keeps old exports loadable.
    results = jax.ffi.ffi_call(call.direction.name, shapes)(
        *operands, operands=",".join(call.operands), results=",".join(names), **attributes
    )
    return list(results[: len(call.results)])


def is_empty(operands: Sequence[Any]) -> bool:
    return any(0 in operand.shape for operand in operands)


def use_kernel(call: Call, operands: Sequence[Any], devices: Sequence[Any], on_cuda: bool) -> bool:
    """Decides, at lowering, what runs. Warns or raises where a kernel is due and cannot."""
    if is_empty(operands):
        return False
    name, forced = call.operation.name, call.implementation == "cuda"
    if not on_cuda and not forced:
        return False

    cause = _uncovered(call, operands)
    error: type[Exception] = ValueError if cause else RuntimeError
    if not on_cuda:
        cause = cause or (
            "the kernels need an NVIDIA GPU, but this call is compiled for another back end. "
            "Run `python -m jaxkern` to see why"
        )
    if cause is None:
        gpus = [device for device in devices if device.platform == "gpu"]
        cause = _extension.obstacle(gpus or _extension.local_gpus())
    if cause is None:
        return True

    if forced:
        raise error(
            f'jaxkern.{name} cannot run with implementation="cuda": {cause}. '
            "Pass implementation=None to allow the reference."
        )
    # The backward pass falls back for the same cause, so one warning speaks for both.
    if call.direction is call.operation.forward:
        warnings.warn(
            f"jaxkern.{name} runs its slower plain-JAX reference on this GPU: {cause}. "
            'Pass implementation="xla" to choose the reference without this warning.',
            FallbackWarning,
            stacklevel=1,
        )
    return False


def _uncovered(call: Call, operands: Sequence[Any]) -> str | None:
    for name, operand in call.named(operands).items():
        if any(jax.export.is_symbolic_dim(size) for size in operand.shape):
            return f"the kernels need fixed shapes, but {name} has the shape {operand.shape}"
    return call.operation.uncovered(call.named(operands), call.options)
