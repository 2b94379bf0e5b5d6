"""Applies an operation whose one result is at once reduced to a weighted sum.

The result's cotangent is then the weights, up to one factor, so the backward pass can run in place
of the forward pass and give that result too. Nothing is computed twice.
"""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import GRAD, Arrays, Call, Implementation, Operation, Result
from jaxkern.reference.rows import wide_dtype


@functools.partial(jax.jit, static_argnums=(0, 3, 4), inline=True)
def apply(
    operation: Operation,
    operands: Arrays,
    weights: jax.Array,
    options: Hashable,
    implementation: Implementation,
) -> jax.Array:
    """`sum(result * weights)`. The backward pass must read the operands and no result."""
    assert operation.backward is not None
    (output,) = operation.results(operands, options)
    forward = pairing.forward_call(operation, operands, options, implementation, (output,))
    backward = dataclasses.replace(
        forward, direction=operation.backward, operands=(*forward.operands, output + GRAD)
    )
    *arrays, weights = pairing.place(backward, operands | {output + GRAD: weights})
    if implementation == "xla":
        return (primitive.trace_reference(forward, *arrays)[0] * weights).sum()
    return _summed(forward, backward, pairing.gradients_of(forward, arrays), arrays, weights)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _summed(
    forward: Call,
    backward: Call,
    gradients: tuple[Result, ...],
    operands: list[jax.Array],
    weights: jax.Array,
) -> jax.Array:
    return (primitive.bind(forward, *operands)[0] * weights).sum()


def _forward(
    forward: Call,
    backward: Call,
    gradients: tuple[Result, ...],
    operands: list[jax.Array],
    weights: jax.Array,
) -> tuple[jax.Array, Any]:
    # Narrow gradients could underflow before the factor, perhaps a loss scale, reaches them.
    wide = (dataclasses.replace(x, dtype=wide_dtype(x)) for x in gradients)
    call = dataclasses.replace(backward, results=(*forward.results, *wide))
    result, *grads = primitive.bind(call, *operands, weights)
    return (result * weights).sum(), (result, grads)


def _backward(
    forward: Call, backward: Call, gradients: tuple[Result, ...], saved: Any, factor: jax.Array
) -> tuple[list[jax.Array | None], jax.Array]:
    result, grads = saved
    scaled = {
        x.name: (grad * factor).astype(x.dtype) for x, grad in zip(gradients, grads, strict=True)
    }
    return [scaled.get(name + GRAD) for name in forward.operands], result * factor


_summed.defvjp(_forward, _backward)
