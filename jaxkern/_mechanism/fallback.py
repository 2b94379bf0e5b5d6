"""Marks plain JAX that stands in for a kernel outside any operation, so that a GPU warns of it."""

import functools
import warnings
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxkern import _jax_internals
from jaxkern._mechanism.declaration import Implementation
from jaxkern._mechanism.dispatch import FallbackWarning


def mark(x: jax.Array, name: str, cause: str, implementation: Implementation) -> jax.Array:
    """Gives back `x`, an input of the plain code. A program that uses it on a GPU warns once."""
    if implementation == "cuda":
        raise ValueError(
            f'jaxkern.{name} cannot run with implementation="cuda": {cause}. '
            "Pass implementation=None to allow plain JAX, outside any "
            'default_implementation("cuda").'
        )
    if implementation == "xla":
        return x
    message = (
        f"jaxkern.{name} runs slower plain JAX on this GPU: {cause}. "
        'Pass implementation="xla" to choose plain JAX without this warning.'
    )
    return _identity.bind(x, message=message)


def _warn(ctx: mlir.LoweringRuleContext, x: Any, *, message: str) -> list[Any]:
    if _jax_internals.is_first_in_program(ctx, message):
        warnings.warn(message, FallbackWarning, stacklevel=1)
    return [x]


# A primitive, because only the lowering knows the back end.
_identity = Primitive("jaxkern_fallback")
_identity.def_impl(functools.partial(xla.apply_primitive, _identity))
_identity.def_abstract_eval(lambda x, *, message: x)
ad.defjvp(_identity, lambda tangent, x, *, message: tangent)
batching.defvectorized(_identity)
mlir.register_lowering(_identity, lambda ctx, x, *, message: [x])
mlir.register_lowering(_identity, _warn, platform="cuda")
