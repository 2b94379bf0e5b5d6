"""Makes the reference round the operands of its products as tensor cores do for float32."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp

from jaxkern._ops.common import matmul as reference


def _round(x):
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(spec, left, right):
    return jnp.einsum(spec, _round(left), _round(right))


def _product_grads(spec, operands, cotangent):
    return jax.vjp(functools.partial(jnp.einsum, spec), *map(_round, operands))[1](
        _round(cotangent)
    )


_product.defvjp(lambda spec, *operands: (_product(spec, *operands), operands), _product_grads)


@contextlib.contextmanager
def products():
    """Holds for attention in programs that are lowered inside it."""
    with mock.patch.object(reference, "einsum", lambda spec, a, b, _: _product(spec, a, b)):
        yield
