"""Stand-ins for the GPU's name and clock, and programs that the tests share."""

import functools

import pytest

from harness import recording, timing, trial

_SHARED = {
    name: functools.cache(getattr(trial, name))
    for name in ("_compile_draw", "_compile_error", "_compile_finite")
}


@pytest.fixture
def shared_programs(monkeypatch):
    """Drawing and comparing an array take longer to compile than a small contender does."""
    for name, cached in _SHARED.items():
        monkeypatch.setattr(trial, name, cached)


@pytest.fixture
def fake_clock(monkeypatch):
    kernels = [timing.Kernel("prepare", 0.25), timing.Kernel("main", 1.0)]
    monkeypatch.setattr(timing, "trace_kernels", lambda program, arguments: kernels)


@pytest.fixture
def fake_machine(monkeypatch):
    run = {"gpu": "Test card", "versions": {"jax": "1"}, "suites": {}}
    monkeypatch.setattr(recording, "describe_machine", lambda: run)
