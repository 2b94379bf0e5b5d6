"""How long a call keeps the GPU busy. On the host's clock, JAX's dispatch hides a short one."""

import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import jax

_CALLS = 10


class NoProfileError(RuntimeError):
    """The calls ran, but their times are unknown."""


def gpu_milliseconds(call: Callable[[], object]) -> float:
    """The mean of a few calls, by JAX's profiler."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    jax.block_until_ready(call())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(_CALLS):
                jax.block_until_ready(call())
        (path,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    spans = [
        (event.start_ns, event.end_ns)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]
    if not spans:
        raise NoProfileError("JAX's profiler saw no kernel: CUPTI is missing, or in use elsewhere")
    return _covered(spans) / _CALLS / 1e6


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union, since a kernel may start before the one before it ends."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
