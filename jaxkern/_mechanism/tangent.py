"""A linear primitive for the tangent of a result, whose transpose is the backward pass.

Under `vmap`, a `custom_vjp` gives each entry its own gradient of a shared weight. A JVP rule that
binds this primitive runs after batching, and so has one gradient for all entries.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkern._mechanism import pairing, primitive
from jaxkern._mechanism.declaration import GRAD, Arrays, Call, Result

# The backward pass: from the forward call, its operands and kept results, the cotangent, and the
# gradients wanted.
PullBack = Callable[[Call, Arrays, jax.Array, Sequence[Result]], Sequence[jax.Array]]


@dataclasses.dataclass(frozen=True)
class _Point:
    """Names the primitive's operands: the call's, the kept results, and then the tangents."""

    call: Call
    kept: tuple[str, ...]
    moving: tuple[int, ...]
    pull_back: PullBack = dataclasses.field(repr=False)

    def split(self, arrays: Sequence[Any]) -> tuple[Sequence[Any], Arrays, Sequence[Any]]:
        count, first_tangent = len(self.call.operands), len(arrays) - len(self.moving)
        kept = dict(zip(self.kept, arrays[count:first_tangent], strict=True))
        return arrays[:count], kept, arrays[first_tangent:]


def nonzero(tangents: Sequence[Any]) -> dict[int, jax.Array]:
    return {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}


def gradients(call: Call, operands: Sequence[jax.Array], moving: Sequence[int]) -> list[Result]:
    by_name = {x.name: x for x in pairing.gradients_of(call, operands)}
    return [by_name[call.operands[i] + GRAD] for i in moving]


def bind(
    call: Call,
    operands: Sequence[jax.Array],
    kept: Arrays,
    moved: dict[int, jax.Array],
    pull_back: PullBack,
) -> jax.Array:
    """The tangent of the call's one result. `moved` has the operands' tangents, by position."""
    point = _Point(call, tuple(kept), tuple(moved), pull_back)
    return _tangent.bind(*operands, *kept.values(), *moved.values(), point=point)


def _by_reference(*arrays: jax.Array, point: _Point) -> jax.Array:
    operands, _, tangents = point.split(arrays)

    def reference(*values: jax.Array) -> jax.Array:
        moved = dict(zip(point.moving, values, strict=True))
        current = (moved.get(i, x) for i, x in enumerate(operands))
        return primitive.trace_reference(point.call, *current)[0]

    return jax.jvp(reference, tuple(operands[i] for i in point.moving), tuple(tangents))[1]


def _abstract_eval(*avals: Any, point: _Point) -> Any:
    def forward(*operands: jax.Array) -> jax.Array:
        return primitive.bind(point.call, *operands)[0]

    return jax.make_jaxpr(forward)(*point.split(avals)[0]).out_avals[0]


def _transpose(cotangent: Any, *arrays: Any, point: _Point) -> list[jax.Array | None]:
    operands, kept, tangents = point.split(arrays)
    if isinstance(cotangent, ad.Zero):
        return [None] * len(arrays)
    wanted = gradients(point.call, operands, point.moving)
    grads = point.pull_back(point.call, point.call.named(operands) | kept, cotangent, wanted)
    own = [x if ad.is_undefined_primal(y) else None for x, y in zip(grads, tangents, strict=True)]
    return [None] * (len(arrays) - len(own)) + own


def _jvp(
    arrays: Sequence[jax.Array], tangents: Sequence[Any], *, point: _Point
) -> tuple[jax.Array, jax.Array]:
    moving = nonzero(tangents)

    def function(moved: dict[int, jax.Array]) -> jax.Array:
        return _by_reference(*(moved.get(i, x) for i, x in enumerate(arrays)), point=point)

    return jax.jvp(function, ({i: arrays[i] for i in moving},), (moving,))


def _batch(
    axis: Any, arrays: Sequence[jax.Array], dims: Sequence[int | None], *, point: _Point
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return _tangent.bind(*arrays, point=point), None
    return jax.vmap(functools.partial(_by_reference, point=point), tuple(dims))(*arrays), 0


# Every use but the transpose goes through the reference.
_tangent = Primitive("jaxkern_tangent")
_tangent.def_impl(_by_reference)
_tangent.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[_tangent] = _jvp
ad.primitive_transposes[_tangent] = _transpose
batching.fancy_primitive_batchers[_tangent] = _batch
mlir.register_lowering(_tangent, mlir.lower_fun(_by_reference, multiple_results=False))
