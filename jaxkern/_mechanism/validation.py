"""Finds the mistakes in an `Operation`, most of which would otherwise just replicate an axis."""

import difflib
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxkern._mechanism.declaration import Operation


def check(operation: "Operation") -> None:
    """Raises `ValueError` with all the mistakes that the fields show."""
    checks = (_axis_names, _array_names, _sharding, _passes)
    _refuse(operation, (mistake for find in checks for mistake in find(operation)))


def check_names(operation: "Operation", field: str, names: Iterable[str]) -> None:
    """For the arrays that a field names only once it is called with operands."""
    _refuse(operation, _unknown(field, names, "array", operation.arrays | operation.gradients))


def _refuse(operation: "Operation", mistakes: Iterable[str]) -> None:
    if found := list(mistakes):
        raise ValueError(f"The operation {operation.name} is misdeclared: {'; '.join(found)}.")


def _unknown(field: str, names: Iterable[str], kind: str, known: Collection[str]) -> Iterator[str]:
    if isinstance(names, str):
        yield f"{field} must be a collection of names, but is the string {names!r}"
        return
    for name in sorted(set(names).difference(known)):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        yield f"{field} names the unknown {kind} {name!r}{hint}"


def _axis_names(operation: "Operation") -> Iterator[str]:
    known: set[str] = set()
    for name in operation.axes:
        own = operation.named_axes(name)
        known.update(own)
        if len(set(own)) < len(own):
            yield f"axes repeats an axis of {name!r}"
    for axis in sorted(filter(operation.is_batch_axis, known)):
        yield f"axes uses {axis!r}, which is reserved for a batch axis"
    fields: dict[str, Iterable[str]] = {
        "fixed_sizes": operation.fixed_sizes,
        "independent": operation.independent,
        "exchange.axis": [operation.exchange.axis] if operation.exchange else [],
        "pools": [operation.pools] if operation.pools else [],
        "groups": itertools.chain(*operation.groups.items()),
        "granules": operation.granules,
        "hands_on": itertools.chain(*operation.hands_on.items()),
    }
    for field, names in fields.items():
        yield from _unknown(field, names, "axis", known)


def _array_names(operation: "Operation") -> Iterator[str]:
    arrays, gradients = operation.arrays, operation.gradients
    either = arrays | gradients
    # Only the source of a derived gradient may be the gradient of something that is no array.
    sources = {x.source for x in operation.derived.values()}
    yield from _unknown("axes", operation.axes.keys() - arrays - sources, "gradient", gradients)
    yield from _unknown("broadcast", operation.broadcast, "array", arrays)
    yield from _unknown("checkpoint_names", operation.checkpoint_names, "array", arrays)
    yield from _unknown("required", operation.required, "array", either)
    if operation.exchange:
        yield from _unknown("exchange.complete", operation.exchange.complete, "array", either)
    for direction in operation.passes:
        yield from _unknown("aliases", itertools.chain(*direction.aliases.items()), "array", either)
    equal = itertools.chain(*operation.equal_grads.items())
    yield from _unknown("equal_grads", equal, "gradient", gradients)
    yield from _unknown("derived", operation.derived, "gradient", gradients)
    yield from _unknown("derived", sources, "array", {*either, *operation.axes})


def _sharding(operation: "Operation") -> Iterator[str]:
    if operation.exchange and operation.exchange.axis in operation.independent:
        yield f"{operation.exchange.axis!r} is both independent and exchanged"
    for field, pairs in (("groups", operation.groups), ("hands_on", operation.hands_on)):
        for source, target in pairs.items():
            if operation.can_split(source):
                yield f"{field} maps {source!r}, which devices may split by itself"
            if not operation.can_split(target):
                yield f"{field} maps to {target!r}, which devices may not split"
    if pooled := operation.pools:
        if pooled not in operation.independent:
            yield f"pools names {pooled!r}, which is not independent"
        for name in sorted(operation.arrays.difference(operation.broadcast)):
            if operation.named_axes(name)[:1] != (pooled,):
                yield f"pools needs {pooled!r} to be the first axis of {name!r}"
    for (giver, taker), name in itertools.product(operation.hands_on.items(), operation.axes):
        own = operation.named_axes(name)
        if giver in own and (giver, taker) not in itertools.pairwise(own):
            yield f"hands_on needs {taker!r} right after {giver!r} in {name!r}"


def _passes(operation: "Operation") -> Iterator[str]:
    if operation.backward is None:
        for field in ("recomputes", "rounds_cotangents", "equal_grads", "derived"):
            if getattr(operation, field):
                yield f"{field} needs a backward pass"
    elif operation.backward.name == operation.forward.name:
        yield f"both passes are called {operation.forward.name!r}"
    for direction in operation.passes:
        if direction.composite and (direction.workspace or direction.aliases or direction.adapter):
            yield f"the composite {direction.name!r} can have no workspace, aliases or adapter"
