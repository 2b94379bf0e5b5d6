"""Turns a function into dead code under a `vmap` over no entries.

The compiler of jax 0.11 crashes on a `shard_map` of empty arrays, and a `vmap` may make them so
long after the `shard_map` was traced, even after it was differentiated.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def skipped(function: Callable[..., list[jax.Array]]) -> Callable[..., list[jax.Array]]:
    """The same function, whose mapped results and gradients then depend on nothing."""

    def marked(*operands: jax.Array) -> list[jax.Array]:
        return [_identity.bind(x) for x in function(*map(_identity.bind, operands))]

    # Residuals would leave the function unmarked. The compiler is free to merge what is recomputed.
    return jax.checkpoint(marked, prevent_cse=False)


def _batch(operands: Any, dims: Any) -> tuple[jax.Array, int]:
    (x,), (dim,) = operands, dims
    return ad.zeros_like_aval(jax.typeof(x)) if x.shape[dim] == 0 else _identity.bind(x), dim


_identity = Primitive("jaxkern_unless_empty")
_identity.def_impl(lambda x: x)
_identity.def_abstract_eval(lambda x: x)
ad.deflinear2(_identity, lambda cotangent, x: [_identity.bind(cotangent)])
batching.primitive_batchers[_identity] = _batch
mlir.register_lowering(_identity, lambda ctx, x: [x])
