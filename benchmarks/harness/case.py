"""What a suite gives the harness: the contenders, the oracle and the inputs of one shape."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from harness.results import PASSES, TRAINING

Function = Callable[..., Any]

K = 1024


def array(shape: Sequence[int], dtype: str = "bfloat16") -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


@dataclasses.dataclass(frozen=True)
class Case:
    """One shape of one operation."""

    group: str
    label: str
    inputs: dict[str, jax.ShapeDtypeStruct]
    outputs: dict[str, jax.ShapeDtypeStruct]
    # Functions of JAX arrays, or each a `pytorch.Contender`.
    contenders: dict[str, Any]
    # Called in float64. A case too large to have one is run once and not timed.
    oracle: Function | None
    # Operations or bytes of each pass, if they are counted.
    work: dict[str, float] | None
    # The name of 10^12 of those a second, or "ms".
    unit: str
    # Groups that are summarized together.
    family: str = ""
    no_gradient: Collection[str] = ()
    # Inputs are standard normal, unless a function here makes something else of that.
    from_normal: dict[str, Function] = dataclasses.field(default_factory=dict)
    # Inputs that are not drawn. They are still arguments, so that no compiler knows their values.
    given: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    # Replaces `trial.WRONG_ABOVE_EPSILONS` epsilons.
    tolerance: float | None = None
    # The same for the other contenders alone.
    peer_tolerance: float | None = None
    # Variables that are set while the case compiles and while it runs.
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    # `(FORWARD,)` for an operation that has no derivative.
    passes: Sequence[str] = PASSES
    # Each contender reads a copy of the inputs. A kernel that spares the L2 cache would otherwise
    # find there what the contender before it has left.
    copies_inputs: bool = False

    @property
    def differentiated(self) -> list[str]:
        if TRAINING not in self.passes:
            return []
        return [name for name in self.inputs if name not in self.no_gradient]

    @property
    def arguments(self) -> list[tuple[str, jax.ShapeDtypeStruct]]:
        """The inputs, and then the cotangents of a case that has gradients."""
        return [*self.inputs.items(), *(self.outputs.items() if TRAINING in self.passes else ())]


def with_gradients(function: Function, case: Case) -> Callable[..., list[jax.Array]]:
    """Turns `function` into `(*inputs, *cotangents) -> [*outputs, *gradients]`."""

    def both_passes(*arguments: jax.Array) -> list[jax.Array]:
        inputs = dict(zip(case.inputs, arguments, strict=False))

        def forward(*varied: jax.Array) -> list[jax.Array]:
            given = inputs | dict(zip(case.differentiated, varied, strict=True))
            return jax.tree.leaves(function(*given.values()))

        outputs, pullback = jax.vjp(forward, *(inputs[name] for name in case.differentiated))
        # As in a model, cotangents come after the outputs. The residuals stay outside the barrier,
        # which would force XLA to store float32 arrays that it prefers to recompute.
        outputs, cotangents = jax.lax.optimization_barrier((outputs, [*arguments[len(inputs) :]]))
        return [*outputs, *pullback(cotangents)]

    return both_passes
