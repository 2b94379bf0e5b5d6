"""Applies an operation: its two primitives paired by `custom_vjp`, or the bare reference."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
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
    # Outside `custom_vjp`, JAX transposes these steps into the collectives that gradients need.
    expanded = partitioning.expand_operands(call, [operands[name] for name in names])
    arrays = _jax_internals.match_varying_axes(partitioning.reshard_operands(call, expanded))
    if implementation == "xla":
        return _by_name(call, primitive.trace_reference(call, *arrays))
    return _by_name(call, _paired(call, _gradients(call, arrays), *arrays))


def _by_name(call: Call, results: list[Any]) -> dict[str, Any]:
    return {result.name: value for result, value in zip(call.results, results, strict=True)}


def _gradients(call: Call, operands: Sequence[jax.Array]) -> tuple[Result, ...]:
    """One for each floating operand. Dead-code elimination drops those that go unused.

    `custom_vjp` could say which are needed, but under `jit` it hands the backward rule whatever
    the forward rule noted when it was last traced, perhaps for other arguments.
    """
    dimensions = call.dimensions(operands)
    gradients = []
    for name, operand in call.named(operands).items():
        if jnp.issubdtype(operand.dtype, jnp.floating):
            dims = enumerate(dimensions[name], start=-operand.ndim)
            summed = tuple(dim for dim, (axis, _) in dims if axis is None)
            gradients.append(Result(name + GRAD, operand.dtype, summed))
    return tuple(gradients)


def _forward(
    call: Call, gradients: tuple[Result, ...], *primals: Any
) -> tuple[list[jax.Array], Arrays]:
    operands = [primal.value for primal in primals]
    results = primitive.bind(call, *operands)
    arrays = call.named(operands) | _by_name(call, results)
    return results, {name: x for name, x in arrays.items() if name in call.operation.saved}


def _backward(
    forward: Call, gradients: tuple[Result, ...], saved: Arrays, cotangents: list[Any]
) -> tuple[jax.Array | None, ...]:
    operation = forward.operation
    operands = dict(saved)
    for name, cotangent in _by_name(forward, cotangents).items():
        if not isinstance(cotangent, SymbolicZero):
            operands[name + GRAD] = cotangent
        elif name + GRAD in operation.required_grads:
            operands[name + GRAD] = ad.zeros_like_aval(cotangent.aval)

    names = operation.in_order(operands)
    call = dataclasses.replace(
        forward, direction=operation.backward, operands=names, results=gradients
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


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _paired(call: Call, gradients: tuple[Result, ...], *operands: jax.Array) -> list[jax.Array]:
    return primitive.bind(call, *operands)


_paired.defvjp(_forward, _backward, symbolic_zeros=True)
