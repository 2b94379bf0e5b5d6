"""Gives forward mode an error with a fix, ahead of the one that `custom_vjp` would raise."""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_Tree = TypeVar("_Tree")


def mark(name: str, operands: _Tree) -> _Tree:
    """Gives back the operands of the `custom_vjp` function behind the public function `name`."""
    leaves, tree = jax.tree.flatten(operands)
    return jax.tree.unflatten(tree, _operands.bind(*leaves, name=name))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, name: str) -> tuple[Any, Any]:
    """Like `custom_vjp`, the mark serves the innermost derivative of any operand and is then gone,
    so forward mode over reverse mode never meets it."""
    marked = [x if isinstance(x, ad.Zero) else _tangent.bind(x, name=name) for x in tangents]
    return list(primals), marked


def _refuse(*_: Any, name: str) -> NoReturn:
    raise TypeError(
        f"jaxkern.{name} can't apply forward-mode autodiff (jvp, jacfwd, linearize) to its "
        "kernels, which form a custom_vjp function. Run the call inside "
        '`with jaxkern.default_implementation("xla"):`, or pass implementation="xla".'
    )


_operands = Primitive("jaxkern_reverse_only")
_operands.multiple_results = True
_operands.def_impl(lambda *xs, name: list(xs))
_operands.def_abstract_eval(lambda *xs, name: list(xs))
ad.primitive_jvps[_operands] = _jvp
batching.primitive_batchers[_operands] = lambda xs, dims, *, name: (mark(name, list(xs)), dims)
mlir.register_lowering(_operands, lambda ctx, *xs, name: list(xs))

# Reverse mode only ever transposes this.
_tangent = Primitive("jaxkern_reverse_only_tangent")
_tangent.def_abstract_eval(lambda x, *, name: x)
ad.primitive_transposes[_tangent] = lambda cotangent, x, *, name: [cotangent]
_tangent.def_impl(_refuse)
batching.primitive_batchers[_tangent] = _refuse
mlir.register_lowering(_tangent, _refuse)
