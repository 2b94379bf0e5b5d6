"""Arithmetic that keeps the NaN of a padded row out of values and derivatives.

A weight or a cotangent of 0 marks such a row, but in IEEE arithmetic `0 * NaN` is NaN.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkern._jax_internals import match_varying_axes


def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a * b`, but 0 where either is 0, in every derivative too. They must share a dtype."""
    return _multiply.bind(*jnp.broadcast_arrays(*match_varying_axes([a, b])))


def cleared(x: jax.Array, where: jax.Array) -> jax.Array:
    """Zeros in place of values that would make derivatives NaN. Tangents pass unchanged."""
    return _cleared(*match_varying_axes([x, where]))


def spoiled(x: jax.Array, where: jax.Array) -> jax.Array:
    """NaN in these places, and in each derivative there that is not multiplied by 0."""
    nans = jnp.where(where, jnp.nan, 0).astype(x.dtype)
    return multiply(x, 1 + nans) + nans


@jax.custom_jvp
def _cleared(x: jax.Array, where: jax.Array) -> jax.Array:
    return jnp.where(where, 0, x)


_cleared.defjvp(lambda primals, tangents: (_cleared(*primals), tangents[0]))


def _impl(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where((a == 0) | (b == 0), 0, a * b)


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    pairs = zip(tangents, reversed(operands), strict=True)
    first, *rest = (multiply(x, other) for x, other in pairs if not isinstance(x, ad.Zero))
    return multiply(*operands), sum(rest, first)


def _transpose(cotangent: Any, a: Any, b: Any) -> list[jax.Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    if ad.is_undefined_primal(a):
        return [multiply(cotangent, b), None]
    return [None, multiply(a, cotangent)]


def _batch(axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None]) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return multiply(*operands), None
    pairs = zip(operands, dims, strict=True)
    moved = (batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis) for x, dim in pairs)
    return multiply(*moved), 0


# A primitive, because JAX cannot transpose a `where` whose condition reads the tangent.
_multiply = Primitive("jaxkern_product")
_multiply.def_impl(_impl)
_multiply.def_abstract_eval(lambda a, b: a.update(weak_type=a.weak_type and b.weak_type))
ad.primitive_jvps[_multiply] = _jvp
ad.primitive_transposes[_multiply] = _transpose
batching.fancy_primitive_batchers[_multiply] = _batch
mlir.register_lowering(_multiply, mlir.lower_fun(_impl, multiple_results=False))
