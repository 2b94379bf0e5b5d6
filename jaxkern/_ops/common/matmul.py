"""Matmuls of arrays that may have 16 bits, accumulated and differentiated in float32 or wider."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

from jaxkern._numerics import wide_dtype

_TF32_MANTISSA_BITS = 10


def exceeds_tf32(precision: Any) -> bool:
    """Whether a canonical precision asks for more bits of an operand than TF32 keeps."""
    if isinstance(precision, DotAlgorithmPreset):
        return "_X" in precision.name or precision.name.startswith(("F32", "F64"))
    if isinstance(precision, DotAlgorithm):
        types = (precision.lhs_precision_type, precision.rhs_precision_type)
        is_wide = any(jnp.finfo(x).nmant > _TF32_MANTISSA_BITS for x in types)
        return is_wide or precision.num_primitive_operations > 1
    # On a GPU, `jnp.dot` takes HIGH for TF32 too.
    return isinstance(precision, tuple) and Precision.HIGHEST in precision


def einsum(spec: str, left: jax.Array, right: jax.Array, precision: Any) -> jax.Array:
    """Widens first: XLA's CPU back end lacks 16-bit GEMMs with a wide result in some layouts.

    That costs no accuracy on a GPU, whose TF32 holds any 16-bit number.
    """
    wide = wide_dtype(left, right)
    return jnp.einsum(spec, left.astype(wide), right.astype(wide), precision=precision)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 3))
def einsum_with_exact_left_grad(
    spec: str, left: jax.Array, right: jax.Array, precision: Any
) -> jax.Array:
    """For a gradient whose summands cancel, so that its cotangent must not be rounded to TF32."""
    return einsum(spec, left, right, precision)


@einsum_with_exact_left_grad.defjvp
def _jvp(
    spec: str, precision: Any, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    (left, right), (left_tangent, right_tangent) = primals, tangents
    tangent = einsum(spec, left_tangent, right, Precision.HIGHEST)
    tangent += einsum(spec, left, right_tangent, precision)
    return einsum_with_exact_left_grad(spec, left, right, precision), tangent
