"""Applies an operation: its two primitives paired by `custom_vjp`, or the bare reference."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxkern import _jax_internals
from jaxkern._mechanism import partitioning, primitive
from jaxkern._mechanism.declaration import GRAD, Arrays, Call, Implementation, Operation, Result


@functools.partial(jax.jit, static_argnums=(0, 2, 3), inline=True)
def apply(
    operation: Operation, operands: Arrays, options: Hashable, implementation: Implementation
) -> Arrays:
    """The operation's results, by name. The operands must be in its canonical form."""
    names = operation.in_order(operands)
    results = tuple(
        Result(name, np.dtype(dtype))
        for name, dtype in operation.results(operands, options).items()
    )
    call = Call(operation, operation.forward, names, results, options, implementation)
    # Outside `custom_vjp`, JAX transposes these two steps into the collectives that gradients need.
    arrays = partitioning.reshard_operands(call, [operands[name] for name in names])
    arrays = _jax_internals.match_varying_axes(arrays)
    run = primitive.trace_reference if implementation == "xla" else _paired
    return _by_name(call, run(call, *arrays))


def _by_name(call: Call, results: list[Any]) -> dict[str, Any]:
    return {result.name: value for result, value in zip(call.results, results, strict=True)}


def _forward(call: Call, *primals: Any) -> tuple[list[jax.Array], tuple[Arrays, list[Result]]]:
    operation = call.operation
    operands = [primal.value for primal in primals]
    results = primitive.bind(call, *operands)

    arrays = call.named(operands) | _by_name(call, results)
    saved = {name: array for name, array in arrays.items() if name in operation.saved}
    dimensions = call.dimensions(operands)
    wanted = []
    for name, primal in call.named(primals).items():
        if primal.perturbed or name + GRAD in operation.required_grads:
            dims = enumerate(dimensions[name], start=-primal.value.ndim)
            summed = tuple(dim for dim, (axis, _) in dims if axis is None)
            wanted.append(Result(name + GRAD, primal.value.dtype, summed))
    return results, (saved, wanted)


def _backward(
    forward: Call, kept: tuple[Arrays, list[Result]], cotangents: list[Any]
) -> tuple[jax.Array | None, ...]:
    operation = forward.operation
    saved, wanted = kept
    operands = dict(saved)
    for name, cotangent in _by_name(forward, cotangents).items():
        if not isinstance(cotangent, SymbolicZero):
            operands[name + GRAD] = cotangent
        elif name + GRAD in operation.required_grads:
            operands[name + GRAD] = ad.zeros_like_aval(cotangent.aval)

    names = operation.in_order(operands)
    call = dataclasses.replace(
        forward, direction=operation.backward, operands=names, results=tuple(wanted)
    )
    grads = _by_name(call, primitive.bind(call, *(operands[name] for name in names)))
    return tuple(
        _sum_shares(operation, name, grads[name + GRAD]) if name + GRAD in grads else None
        for name in forward.operands
    )


def _sum_shares(operation: Operation, name: str, grad: jax.Array) -> jax.Array:
    """Sums a gradient over the axes that it has and its operand lacks."""
    axes, own = operation.named_axes(name + GRAD), operation.named_axes(name)
    extra = tuple(dim for dim, axis in enumerate(axes, start=-len(axes)) if axis not in own)
    return grad.sum(extra) if extra else grad


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _paired(call: Call, *operands: jax.Array) -> list[jax.Array]:
    return primitive.bind(call, *operands)


_paired.defvjp(_forward, _backward, symbolic_zeros=True)
