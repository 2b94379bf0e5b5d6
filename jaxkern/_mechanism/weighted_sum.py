"""Applies an operation whose one result is at once weighted, and summed over its last axes.

The result's cotangent is then the weights, up to one factor for each sum. If no operand is shared
among the sums, the backward pass runs in place of the forward pass and gives the result too, so
nothing is computed twice. Otherwise it waits for the factors, since each sum would need its own
copy of the shared operand's gradient.

`vmap` turns the first case into the second, which a `custom_vjp` would not see. So the choice is
made in the JVP of a primitive, after batching.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkern._mechanism import padding, pairing, primitive, tangent
from jaxkern._mechanism.declaration import GRAD, Arrays, Call, Implementation, Operation, Result
from jaxkern._numerics import wide_dtype


@functools.partial(jax.jit, static_argnums=(0, 3, 4, 5), inline=True)
def apply(
    operation: Operation,
    operands: Arrays,
    weights: jax.Array,
    reduced: int,
    options: Any,
    implementation: Implementation,
) -> jax.Array:
    """`result * weights`, summed over the last `reduced` axes. A weight of 0 masks even a NaN.

    The backward pass must read the operands and no result. The options must have a field `summed`,
    which tells it the axes to sum each gradient over.
    """
    (output,) = operation.results(operands, options)
    call = pairing.forward_call(operation, operands, options, implementation, (output,))
    *arrays, weights = pairing.place(_backward_call(call), operands | {output + GRAD: weights})
    if implementation == "xla":
        return _weighted(primitive.trace_reference(call, *arrays)[0], weights, reduced)
    (result,) = primitive.bind(call, *jax.lax.stop_gradient(arrays))
    value = _weighted(result, jax.lax.stop_gradient(weights), reduced)
    return _differentiable.bind(value, weights, *arrays, call=call, reduced=reduced)


def _sum_last(x: jax.Array, count: int) -> jax.Array:
    return x.sum(tuple(range(x.ndim - count, x.ndim)))


def _without_padding(result: jax.Array, weights: jax.Array) -> jax.Array:
    """Zeros for what only a weight of 0 masks, so that even this weight's gradient is finite."""
    return jnp.where((weights == 0) & ~jnp.isfinite(result), 0, result)


def _weighted(result: jax.Array, weights: jax.Array, reduced: int) -> jax.Array:
    return _sum_last(padding.multiply(_without_padding(result, weights), weights), reduced)


def _backward_call(forward: Call) -> Call:
    assert forward.operation.backward is not None
    operands = (*forward.operands, forward.results[0].name + GRAD)
    return dataclasses.replace(forward, direction=forward.operation.backward, operands=operands)


def _run_backward(
    forward: Call, operands: Arrays, cotangent: jax.Array, results: Sequence[Result]
) -> list[jax.Array]:
    arrays = list(operands.values())
    summed = tuple((x.name, x.summed) for x in pairing.gradients_of(forward, arrays))
    options: Any = forward.options
    options = dataclasses.replace(options, summed=summed)
    call = dataclasses.replace(_backward_call(forward), results=tuple(results), options=options)
    return primitive.bind(call, *arrays, cotangent)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call, reduced: int
) -> tuple[jax.Array, Any]:
    """Finds the value anew, which leaves the one that was given as dead code."""
    (_, weights, *operands), (_, weights_tangent, *rest) = primals, tangents
    moved, kept = tangent.nonzero(rest), weights.ndim - reduced
    terms = []
    if not moved:
        (result,) = primitive.bind(call, *operands)
    elif all(x.shape[:kept] == weights.shape[:kept] for x in moved.values()):
        # Narrow gradients could underflow before the factor, perhaps a loss scale, reaches them.
        gradients = tangent.gradients(call, operands, tuple(moved))
        wide = [dataclasses.replace(x, dtype=wide_dtype(x)) for x in gradients]
        result, *grads = _run_backward(call, call.named(operands), weights, [*call.results, *wide])
        for grad, direction in zip(grads, moved.values(), strict=True):
            partials = padding.multiply(grad, direction.astype(grad.dtype))
            terms.append(_sum_last(partials, partials.ndim - kept).astype(result.dtype))
    else:
        (result,) = primitive.bind(call, *operands)
        change = tangent.bind(call, operands, {}, moved, _run_backward)
        terms.append(_sum_last(padding.multiply(change, weights), reduced))
    if not isinstance(weights_tangent, ad.Zero):
        partials = padding.multiply(_without_padding(result, weights), weights_tangent)
        terms.append(_sum_last(partials, reduced))
    value = _weighted(result, weights, reduced)
    return value, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(value)


def _batch(
    axis: Any, arrays: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call, reduced: int
) -> tuple[jax.Array, int | None]:
    """As for the passes, the mapped axis becomes one more leading batch axis."""
    if all(dim is None for dim in dims):
        return _differentiable.bind(*arrays, call=call, reduced=reduced), None
    batched = [
        jnp.expand_dims(x, 0)
        if dim is None and name in call.operation.broadcast
        else batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for name, x, dim in zip(("value", "weights", *call.operands), arrays, dims, strict=True)
    ]
    return _differentiable.bind(*batched, call=call, reduced=reduced), 0


# Returns its first operand, the weighted sum, with the derivative in the weights and the operands.
_differentiable = Primitive("jaxkern_weighted_sum")
_differentiable.def_impl(lambda value, *_, **parameters: value)
_differentiable.def_abstract_eval(lambda value, *_, **parameters: value)
ad.primitive_jvps[_differentiable] = _jvp
batching.fancy_primitive_batchers[_differentiable] = _batch
mlir.register_lowering(_differentiable, lambda ctx, value, *_, **parameters: [value])
