"""Runs one case: how far the kernels are from the reference, and how long each contender takes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from jaxkern._check import timing
from jaxkern._check.cases import Case, Draw, Function
from jaxkern._mechanism.declaration import Implementation

# Both sides round to bfloat16 a few times, each worth up to 0.4% of the largest value.
TOLERANCE = 0.02


class Trial:
    """A case with its arguments, and with a cotangent if it has gradients."""

    def __init__(self, case: Case, draw: Draw) -> None:
        self.case, self.arguments = case, tuple(case.arguments(draw))
        self.out_grad = None
        if case.gradients:
            with jk.default_implementation("xla"):
                out = jax.eval_shape(case.ours, *self.arguments)
            self.out_grad = draw.normal(out.shape, dtype=out.dtype)

    def traced(self, function: Function, implementation: Implementation) -> jax.stages.Traced:
        """A program that gives the result, and then the gradients."""
        count = self.case.gradients

        def passes(arguments: Sequence[Any], out_grad: jax.Array | None) -> Sequence[jax.Array]:
            if not count:
                return [function(*arguments)]
            out, vjp = jax.vjp(lambda *xs: function(*xs, *arguments[count:]), *arguments[:count])
            # As in a model, the cotangent follows the result. XLA would fuse both passes.
            out, out_grad = jax.lax.optimization_barrier((out, out_grad))
            return [out, *vjp(out_grad)]

        with jk.default_implementation(implementation):
            return jax.jit(passes).trace(self.arguments, self.out_grad)

    def compiled(self, function: Function, implementation: Implementation) -> jax.stages.Compiled:
        return self.traced(function, implementation).lower().compile()

    def reference(self) -> Sequence[np.ndarray]:
        # It runs once, so autotuning would only cost seconds.
        untuned = {"xla_gpu_autotune_level": 0}
        return self.results(self.traced(self.case.ours, "xla").lower().compile(untuned))

    def results(self, program: jax.stages.Compiled) -> Sequence[np.ndarray]:
        return jax.device_get(program(self.arguments, self.out_grad))

    def milliseconds(self, program: jax.stages.Compiled) -> float:
        return timing.gpu_milliseconds(lambda: program(self.arguments, self.out_grad))


def errors(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> np.ndarray:
    """One for each result, and NaN if it holds one."""
    return np.array([_error(*pair) for pair in zip(actual, expected, strict=True)])


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    if jnp.issubdtype(expected.dtype, jnp.integer):
        return float(np.mean(actual != expected))
    expected = expected.astype(np.float32).ravel()
    difference = actual.astype(np.float32).ravel() - expected
    # The first sees small errors everywhere, and the second a large one anywhere.
    ratios = [np.linalg.norm(difference, p) / np.linalg.norm(expected, p) for p in (2, np.inf)]
    return float(np.max(ratios))
