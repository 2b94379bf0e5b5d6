"""GPU time of compiled programs, from CUPTI."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

REPEATS = 7

Program = jax.stages.Compiled | jax.stages.Wrapped
Call = tuple[Program, Sequence[jax.Array]]


class Kernel(NamedTuple):
    name: str
    ms: float


def total_ms(kernels: Sequence[Kernel]) -> float:
    return sum(kernel.ms for kernel in kernels)


def trace_kernels(program: Program, arguments: Sequence[Any]) -> list[Kernel]:
    """Runs `program` once to warm up, then again to list every kernel that it launches."""
    from jax.experimental.mosaic.gpu.profiler import Cupti

    # Detaching CUPTI after each of hundreds of measurements would outlast the measurements.
    _, kernels = Cupti(finalize=False).measure(program, aggregate=False)(*arguments)
    if not kernels:
        raise RuntimeError("CUPTI saw no kernel. Is another profiler attached?")
    return [Kernel(*kernel) for kernel in kernels]


def round_robin(names: Sequence[str]) -> list[str]:
    """Each round starts with another, because a card at its power limit slows down as it works."""
    count = len(names)
    return [names[(repeat + i) % count] for repeat in range(REPEATS) for i in range(count)]


def median_runs(calls: dict[str, Call]) -> dict[str, list[Kernel]]:
    """The kernels of each call's median run."""
    runs: dict[str, list[list[Kernel]]] = {name: [] for name in calls}
    for name in round_robin(list(calls)):
        runs[name].append(trace_kernels(*calls[name]))
    return {name: sorted(runs[name], key=total_ms)[REPEATS // 2] for name in calls}


def median_wall_ms(names: Sequence[str], run: Callable[[str], object]) -> dict[str, float]:
    """For calls so long that the host's clock will do. `run` must wait for its results."""
    times: dict[str, list[float]] = {name: [] for name in names}
    for name in round_robin(names):
        start = time.perf_counter()
        run(name)
        times[name].append((time.perf_counter() - start) * 1000)
    return {name: statistics.median(each) for name, each in times.items()}
