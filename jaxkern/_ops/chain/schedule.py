"""Gathers steps that follow each other into chains, and makes one custom call of each."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from jaxkern import _jax_internals
from jaxkern._mechanism.dispatch import CustomCall
from jaxkern._ops.chain.steps import LATE_OPERANDS, Step, is_reshape, opaque, variables

# No result of a chain shares its memory with another.
_MOST_RESULT_BYTES = 2**25
# XLA replays only this many calls or more as a CUDA graph, without which the host falls behind.
_FEWEST_CALLS = 5
_FEW_STEPS = 16


@dataclasses.dataclass(eq=False)
class Chain:
    """One custom call. A step's buffer is its operand `i`, or as `~i` its result `i`."""

    calls: list[CustomCall] = dataclasses.field(default_factory=list)
    buffers: list[list[int]] = dataclasses.field(default_factory=list)
    """Of each step, but for the workspace. All share one, the last result."""
    results: list[Any] = dataclasses.field(default_factory=list)
    aliases: dict[int, int] = dataclasses.field(default_factory=dict)

    def __call__(self, *operands: jax.Array) -> Sequence[jax.Array]:
        sizes = [x.results["workspace"].size for x in self.calls if "workspace" in x.results]
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.results]
        results.append(jax.ShapeDtypeStruct((max([1, *sizes]),), np.uint8))
        attributes: dict[str, Any] = {"steps": np.int64(len(self.calls))}
        for i, (step, buffers) in enumerate(zip(self.calls, self.buffers, strict=True)):
            shapes = [x.shape for x in (*step.operands.values(), *step.results.values())]
            pairs = zip([*buffers, ~len(self.results)], shapes, strict=False)
            views = [x for buffer, shape in pairs for x in (buffer, len(shape), *shape)]
            attributes[f"step{i}"] = step.attributes | {"target": step.target}
            attributes[f"step{i}_buffers"] = np.array(views, np.int64)
        call = jax.ffi.ffi_call("jaxkern_chain", results, input_output_aliases=self.aliases)
        return call(*_jax_internals.match_varying_axes(operands), **attributes)[:-1]


class _OpenChain:
    """A chain that may still grow, and the equations that must wait for it."""

    def __init__(self) -> None:
        self.chain = Chain()
        self.steps: list[Step] = []
        self.operands: list[Any] = []
        self.followers: list[Any] = []
        self.held: dict[Var, int] = {}  # The chain's results and their reshapes, as buffers.
        self.pending: set[Var] = set()  # Those, and all that is computed from them.
        self.overwritten: set[tuple[int, Any]] = set()  # Sizes and dtypes of operands.
        self.result_bytes = 0

    def takes(self, step: Step) -> bool:
        call = step.call
        for place, (name, atom) in enumerate(zip(call.operands, step.operands, strict=True)):
            if isinstance(atom, Var) and atom in self.pending:
                if atom not in self.held or name not in LATE_OPERANDS[call.target]:
                    return False
            # XLA may pass one buffer twice, and this step is due its contents as they were.
            elif place not in call.aliases and _kind(atom) in self.overwritten:
                return False
        return self.result_bytes + _fresh_bytes(step) <= _MOST_RESULT_BYTES

    def add(self, step: Step) -> None:
        chain, buffers = self.chain, []
        for place, atom in enumerate(step.operands):
            if isinstance(atom, Var) and atom in self.held:
                buffers.append(self.held[atom])
                continue
            if place in step.call.aliases:
                chain.aliases[len(self.operands)] = len(chain.results) + step.call.aliases[place]
                self.overwritten.add(_kind(atom))
            buffers.append(len(self.operands))
            self.operands.append(atom)
        for result in step.results:
            self.held[result] = ~len(chain.results)
            buffers.append(self.held[result])
            chain.results.append(result.aval)
        chain.calls.append(step.call)
        chain.buffers.append(buffers)
        self.steps.append(step)
        self.pending.update(step.results)
        self.result_bytes += _fresh_bytes(step)

    def feeds(self, equation: Any) -> bool:
        return not self.pending.isdisjoint(variables(equation.invars))

    def follow_with(self, equation: Any) -> None:
        self.followers.append(equation)
        self.pending.update(equation.outvars)
        if is_reshape(equation) and equation.invars[0] in self.held:
            self.held[equation.outvars[0]] = self.held[equation.invars[0]]

    def equations(self) -> list[Any]:
        if len(self.steps) < 2:
            return [*(x for step in self.steps for x in step.equations), *self.followers]
        first = self.steps[0].equations[0]
        joint = first.replace(
            primitive=opaque,
            invars=self.operands,
            outvars=[x for step in self.steps for x in step.results],
            params={"run": self.chain, "avals": tuple(self.chain.results)},
        )
        return [joint, *self.followers]


def _kind(atom: Any) -> tuple[int, Any]:
    return atom.aval.size, atom.aval.dtype


def _fresh_bytes(step: Step) -> int:
    fresh = (x.aval for i, x in enumerate(step.results) if i not in step.call.aliases.values())
    return sum(x.size * x.dtype.itemsize for x in fresh)


def joined(items: Sequence[Any]) -> list[Any]:
    """Equations in place of steps and equations. What needs no open chain goes before it."""
    longest = max(sum(isinstance(x, Step) for x in items) // _FEWEST_CALLS, _FEW_STEPS)
    equations, current = [], _OpenChain()
    for item in items:
        if isinstance(item, Step):
            if len(current.steps) == longest or not current.takes(item):
                equations += current.equations()
                current = _OpenChain()
            current.add(item)
        elif current.feeds(item):
            current.follow_with(item)
        else:
            equations.append(item)
    return equations + current.equations()
