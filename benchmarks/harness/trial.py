"""Compiles, checks and times the contenders of a case."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from harness import pytorch, timing
from harness.case import Case, Function, with_gradients
from harness.results import OURS, TRAINING, UNCHECKED, Outcome, Row

Program = Future[timing.Program]

# A relative L2 error above this many epsilons of the first input's dtype is wrong, not imprecise.
WRONG_ABOVE_EPSILONS = 2

# Only XLA's compiler runs in parallel: a peer's Python need not be safe in threads.
_TRACING = threading.Lock()


def compile_program(
    function: Function, shapes: Sequence[Any], donated: Sequence[int] = (), **options: Any
) -> jax.stages.Compiled:
    # A new function misses JAX's caches. A shared executable would replay the CUDA graph that it
    # captured in another case's environment.
    with _TRACING:
        lowered = jax.jit(lambda *arguments: function(*arguments), donate_argnums=donated).lower(
            *shapes
        )
    return lowered.compile(options or None)


_compile_untuned = functools.partial(compile_program, xla_gpu_autotune_level=0)


def _compile_pass(case: Case, name: str, pass_name: str) -> timing.Program:
    function = case.contenders[name]
    if isinstance(function, pytorch.Contender):
        return pytorch.Program(function, case, pass_name)
    if pass_name == TRAINING:
        return compile_program(with_gradients(function, case), [x for _, x in case.arguments])
    return compile_program(function, list(case.inputs.values()))


def _compile_oracle(case: Case, shapes: Sequence[Any]) -> jax.stages.Compiled:
    def in_float64(*arguments: jax.Array) -> list[jax.Array]:
        wide = (x.astype(float) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arguments)
        oracle = with_gradients(case.oracle, case) if TRAINING in case.passes else case.oracle
        return [x.astype(jnp.float32) for x in jax.tree.leaves(oracle(*wide))]

    with jax.enable_x64(True):
        return _compile_untuned(in_float64, shapes)


def _compile_draw(like: jax.ShapeDtypeStruct, from_normal: Function | None) -> jax.stages.Compiled:
    def draw(key: jax.Array) -> jax.Array:
        # Drawn in float32, since a 16-bit draw takes only a few hundred distinct values.
        normal = jax.random.normal(key, like.shape, jnp.float32)
        return (from_normal(normal) if from_normal else normal).astype(like.dtype)

    return _compile_untuned(draw, [jax.random.key(0)])


def _sources(case: Case, start: Function) -> list[Program | np.ndarray]:
    """For each argument, its given values or the program that draws it."""
    return [
        case.given[name]
        if name in case.given
        else start(_compile_draw, like, case.from_normal.get(name))
        for name, like in case.arguments
    ]


def _draw(sources: Sequence[Program | np.ndarray]) -> list[jax.Array]:
    return [
        source.result()(jax.random.key(seed))
        if isinstance(source, Future)
        else jax.device_put(source)
        for seed, source in enumerate(sources)
    ]


def draw_arguments(case: Case) -> list[jax.Array]:
    """The arrays on which `measure` would run the case."""
    with ThreadPoolExecutor() as pool:
        return _draw(_sources(case, pool.submit))


def _compile_error(like: jax.ShapeDtypeStruct) -> jax.stages.Compiled:
    def relative_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
        difference = actual.astype(jnp.float32) - expected
        return jnp.sqrt(jnp.sum(difference**2) / jnp.sum(expected**2))

    return _compile_untuned(relative_error, [like, jax.ShapeDtypeStruct(like.shape, jnp.float32)])


def _compile_finite(like: jax.ShapeDtypeStruct) -> jax.stages.Compiled:
    return _compile_untuned(lambda array: jnp.isfinite(array).all(), [like])


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - previous.keys():
            del os.environ[name]
        os.environ.update(previous)


def refusal(error: Exception, context: str = "") -> Outcome:
    first_line = str(error).strip().partition("\n")[0]
    return {"failure": "refused", "reason": f"{context}{type(error).__name__}: {first_line}"}


class _Trial:
    """The programs of one case, which start compiling at construction."""

    def __init__(
        self,
        case: Case,
        names: Sequence[str],
        start: Function,
        start_once: Function,
        with_oracle: bool,
    ) -> None:
        self.case = case
        self.names = [name for name in names if name in case.contenders]
        shapes = [like for _, like in case.arguments]
        self.programs: dict[str, dict[str, Program]] = {
            pass_name: {name: start(_compile_pass, case, name, pass_name) for name in self.names}
            for pass_name in case.passes
        }
        self.sources = _sources(case, start_once)
        self.results = case.outputs | {name: case.inputs[name] for name in case.differentiated}
        self.oracle = start(_compile_oracle, case, shapes) if case.oracle and with_oracle else None
        compile_check = _compile_error if self.oracle else _compile_finite
        self.checks = [start_once(compile_check, like) for like in self.results.values()]

    def _compare(
        self, contender: str, actual: list[jax.Array], expected: list[jax.Array] | None
    ) -> Outcome:
        dtype = next(iter(self.case.inputs.values())).dtype
        tolerance = self.case.tolerance or WRONG_ABOVE_EPSILONS * float(jnp.finfo(dtype).eps)
        if contender != OURS:
            tolerance = self.case.peer_tolerance or tolerance
        errors = {}
        for index, (name, array) in enumerate(zip(self.results, actual, strict=False)):
            check = self.checks[index].result()
            if expected is None:
                if not check(array):
                    return {"failure": "wrong", "reason": f"{name} is not finite"}
                continue
            error = errors[name] = float(check(array, expected[index]))
            if not error <= tolerance:
                return {"failure": "wrong", "reason": f"relative error of {error:.1e} in {name}"}
        return {"errors": errors} if errors else {}

    def _check(
        self,
        name: str,
        program: Program,
        arguments: list[jax.Array],
        expected: list[jax.Array] | None,
    ) -> Outcome:
        try:
            compiled = program.result()
            actual = jax.tree.leaves(jax.block_until_ready(compiled(*arguments)))
            outcome = {} if name in UNCHECKED else self._compare(name, actual, expected)
        except Exception as error:  # Each library refuses a shape with a type of its own.
            return refusal(error)
        if isinstance(compiled, pytorch.Program):
            return outcome
        return outcome | {"temporary_bytes": compiled.memory_analysis().temp_size_in_bytes}

    def _outcomes(self) -> dict[str, dict[str, Outcome]]:
        arrays = _draw(self.sources)
        expected = self.oracle and jax.block_until_ready(self.oracle.result()(*arrays))
        outcomes = {}
        for pass_name, programs in self.programs.items():
            arguments = arrays if pass_name == TRAINING else arrays[: len(self.case.inputs)]
            checked = {
                name: self._check(name, programs[name], arguments, expected) for name in programs
            }
            ran = [name for name in programs if checked[name].get("failure") != "refused"]
            own = jnp.copy if self.case.copies_inputs else lambda array: array
            calls = {
                name: (programs[name].result(), [own(array) for array in arguments])
                for name in ran
                if self.case.oracle
            }
            for name, kernels in timing.median_runs(calls).items():
                checked[name]["ms"] = timing.total_ms(kernels)
                checked[name]["kernels"] = [(k.name[:80], round(k.ms, 5)) for k in kernels]
            outcomes[pass_name] = checked
        return outcomes

    def run(self) -> Row:
        try:
            with _environment(self.case.environment):
                outcomes = self._outcomes()
        except Exception as error:  # One shape that runs out of memory must not cost the others.
            failure = refusal(error, "the oracle or the timing failed with ")
            outcomes = {each: dict.fromkeys(self.names, failure) for each in self.case.passes}
        return {
            "family": self.case.family,
            "group": self.case.group,
            "label": self.case.label,
            "work": self.case.work,
            "unit": self.case.unit,
            "outcomes": outcomes,
        }


def measure(
    cases: Sequence[Case], contenders: Sequence[str], *, with_oracle: bool = True
) -> Iterator[Row]:
    """Yields one row for each case. A contender with wrong values is marked, and still timed.

    Without the oracle, values only have to be finite.
    """
    # Compilation ends before any timing starts, because XLA's autotuner uses the GPU.
    trials = []
    for variables, group in itertools.groupby(cases, lambda case: case.environment):
        # Threads share the environment, so it changes only when none is left.
        with _environment(variables), ThreadPoolExecutor() as pool:
            start, start_once = pool.submit, functools.cache(pool.submit)
            trials += [_Trial(case, contenders, start, start_once, with_oracle) for case in group]
    while trials:
        yield trials.pop(0).run()
