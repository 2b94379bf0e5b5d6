"""Compiles, checks and times the contenders of any family of kernels."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

import timing
from results import FORWARD, PASSES, TRAINING, Outcome, Row

Function = Callable[..., jax.Array]
Program = Future[jax.stages.Compiled]

# A result with a relative L2 error above this many epsilons of its dtype is wrong, not imprecise.
WRONG_ABOVE_EPSILONS = 2

# Only XLA's compiler runs in parallel: a peer's Python need not be safe in threads.
_TRACING = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Case:
    """One shape of one operation."""

    group: str
    label: str
    inputs: dict[str, jax.ShapeDtypeStruct]
    output: jax.ShapeDtypeStruct
    contenders: dict[str, Function]
    # Called in float64. A case too large to have one is run once and not timed.
    oracle: Function | None
    # Operations or bytes of each pass, and the name of 10^12 of them a second.
    work: dict[str, float]
    unit: str


def with_gradients(function: Function) -> Callable[..., tuple[jax.Array, ...]]:
    """Turns `function` into `(*inputs, cotangent) -> (output, *gradients)`."""

    def both_passes(*arguments: jax.Array) -> tuple[jax.Array, ...]:
        *inputs, cotangent = arguments
        # In a model other layers lie between the passes, so XLA may not fuse them here either.
        (output, pullback), cotangent = jax.lax.optimization_barrier(
            (jax.vjp(function, *inputs), cotangent)
        )
        return output, *pullback(cotangent)

    return both_passes


def _compile(
    function: Callable[..., Any], shapes: Sequence[Any], **options: Any
) -> jax.stages.Compiled:
    with _TRACING:
        lowered = jax.jit(function).lower(*shapes)
    return lowered.compile(options or None)


def _compile_oracle(oracle: Function, shapes: Sequence[Any]) -> jax.stages.Compiled:
    def in_float64(*arguments: jax.Array) -> list[jax.Array]:
        exact = with_gradients(oracle)(*(array.astype(jnp.float64) for array in arguments))
        return [array.astype(jnp.float32) for array in exact]

    with jax.enable_x64(True):
        return _compile(in_float64, shapes, xla_gpu_autotune_level=0)


def _random_arrays(shapes: Sequence[jax.ShapeDtypeStruct], key: jax.Array) -> list[jax.Array]:
    # Drawn in float32, since a 16-bit draw takes only a few hundred distinct values.
    keys = jax.random.split(key, len(shapes))
    return [
        jax.random.normal(key, shape.shape, jnp.float32).astype(shape.dtype)
        for key, shape in zip(keys, shapes, strict=True)
    ]


@jax.jit
def _relative_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    difference = actual.astype(jnp.float32) - expected
    return jnp.sqrt(jnp.sum(difference**2) / jnp.sum(expected**2))


def _refusal(error: Exception) -> Outcome:
    first_line = str(error).strip().partition("\n")[0]
    return {"failure": "refused", "reason": f"{type(error).__name__}: {first_line}"}


class _Trial:
    """The programs of one case, which start compiling at construction."""

    def __init__(self, case: Case, names: Sequence[str], pool: ThreadPoolExecutor) -> None:
        start = functools.partial(pool.submit, _compile)
        self.case = case
        shapes = [*case.inputs.values(), case.output]
        self.key = jax.random.key(0)
        self.draw = start(functools.partial(_random_arrays, shapes), [self.key])
        self.oracle = case.oracle and pool.submit(_compile_oracle, case.oracle, shapes)
        contenders = {name: case.contenders[name] for name in names if name in case.contenders}
        self.programs = {
            FORWARD: {name: start(f, shapes[:-1]) for name, f in contenders.items()},
            TRAINING: {name: start(with_gradients(f), shapes) for name, f in contenders.items()},
        }

    def _check(
        self, program: Program, arguments: Sequence[jax.Array], expected: Sequence[jax.Array] | None
    ) -> Outcome:
        try:
            compiled = program.result()
            actual = jax.tree.leaves(jax.block_until_ready(compiled(*arguments)))
        except Exception as error:  # Each library refuses a shape with a type of its own.
            return _refusal(error)

        outcome: Outcome = {"temporary_bytes": compiled.memory_analysis().temp_size_in_bytes}
        for index, array in enumerate(actual):
            name = ["output", *self.case.inputs][index]
            if expected is None:
                if not jnp.isfinite(array).all():
                    return {"failure": "wrong", "reason": f"{name} is not finite"}
                continue
            error = float(_relative_error(array, expected[index]))
            if not error <= WRONG_ABOVE_EPSILONS * float(jnp.finfo(array.dtype).eps):
                return {"failure": "wrong", "reason": f"relative error of {error:.1e} in {name}"}
            outcome.setdefault("errors", {})[name] = error
        return outcome

    def run(self) -> Row:
        case = self.case
        arrays = self.draw.result()(self.key)
        expected = self.oracle.result()(*arrays) if self.oracle else None
        outcomes: dict[str, dict[str, Outcome]] = {}
        for pass_name in PASSES:
            arguments = arrays if pass_name == TRAINING else arrays[:-1]
            programs = self.programs[pass_name]
            checked = {name: self._check(programs[name], arguments, expected) for name in programs}
            right = [name for name in programs if "errors" in checked[name]]
            calls = {name: (programs[name].result(), arguments) for name in right}
            for name, kernels in timing.median_runs(calls).items():
                checked[name]["ms"] = timing.total_ms(kernels)
                checked[name]["kernels"] = [(k.name[:80], round(k.ms, 5)) for k in kernels]
            outcomes[pass_name] = checked
        return {
            "group": case.group,
            "label": case.label,
            "work": case.work,
            "unit": case.unit,
            "outcomes": outcomes,
        }


def measure(cases: Sequence[Case], contenders: Sequence[str]) -> Iterator[Row]:
    """Yields one row for each case. A contender is timed only if its values are right."""
    # Compilation ends before any timing starts, because XLA's autotuner uses the GPU.
    with ThreadPoolExecutor() as pool:
        trials = [_Trial(case, contenders, pool) for case in cases]
    while trials:
        yield trials.pop(0).run()
