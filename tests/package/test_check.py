"""`python -m jaxkern --check`: what it runs, and that it tells right from wrong."""

import dataclasses
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace as Fields

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern import __main__ as command
from jaxkern import _extension
from jaxkern._check import measure, plain, timing
from jaxkern._check.cases import Case, Draw, cases
from jaxkern._check.table import check
from jaxkern._mechanism.default import resolved
from lowering import custom_calls

ROOT = Path(__file__).parents[2]
host = pytest.mark.host


class Zeros(Draw):
    """Takes no memory while tracing."""

    def normal(self, shape, deviation=1, dtype=jnp.bfloat16):
        return jnp.zeros(shape, dtype)


class Floats(Draw):
    def normal(self, shape, deviation=1, dtype=None):
        return super().normal(shape, deviation, np.float32)


def lowered_calls(case):
    found = []

    def lower():
        traced = measure.Trial(case, Zeros()).traced(case.ours, "cuda")
        found.extend(custom_calls(traced.lower(lowering_platforms=("cuda",)).as_text()))

    jax.eval_shape(lower)
    return found


@host
@pytest.mark.parametrize("portable", ["0", "1"])
def test_every_family_runs_a_kernel(extension, monkeypatch, portable):
    monkeypatch.setenv("JAXKERN_PORTABLE", portable)
    calls = [lowered_calls(case) for case in cases()]
    assert all(calls)
    names = {f'"{name}"' for own in calls for name in own}
    handlers = {path: path.read_text() for path in (ROOT / "cc").glob("*/*.cc")}
    checked = {path.parent.name for path, text in handlers.items() if any(x in text for x in names)}
    families = {x.parent.name for x in (ROOT / "jaxkern/_ops").glob("*/__init__.py")} - {"common"}
    assert checked == families - ({"chain"} if portable == "1" else set())
    assert ('"jaxkern_fp8_gemm"' in names) == (portable == "0")


@host
@pytest.mark.parametrize(
    "case", [x for x in cases(128) if x.xla and "sample" not in x.name], ids=lambda x: x.name
)
def test_xla_is_timed_on_the_same_work(case):
    trial = measure.Trial(case, Floats())
    error = measure.errors(trial.results(trial.compiled(case.xla, None)), trial.reference()).max()
    assert error <= (0.045 if "fp8" in case.name else 1e-4)  # XLA's does not round to fp8.


@host
def test_xla_samples_from_the_same_tokens():
    logits = jnp.log(jnp.tile(jnp.array([0.05, 0.3, 0.5, 0.03, 0.12]), (256, 1)))
    keys = jax.random.split(jax.random.key(0), 256)
    for tokens in plain.sample(logits, keys, top_p=0.9), jk.sample(logits, keys, top_p=0.9)[0]:
        assert set(tokens.tolist()) == {1, 2, 4}


def faulty(name, fault):
    """A case in which all but the reference go through `fault`."""

    def ours(x):
        return jk.softmax(x if resolved(None) == "xla" else fault(x))

    return Case(name, lambda draw: [draw.normal((512, 64))], ours, plain.softmax, gradients=1)


def refuse(*arguments):
    raise RuntimeError("out of memory\nand much else")


RIGHT = faulty("right", lambda x: x)


@pytest.fixture
def stopwatch(monkeypatch):
    """In place of the GPU's: an eighth of a millisecond for each result."""
    monkeypatch.setattr(timing, "gpu_milliseconds", lambda call: len(call()) / 8)


def rows(text):
    lines = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("| ")]
    headings, *others = ([cell.strip() for cell in line] for line in lines)
    return {row[0]: dict(zip(headings, row, strict=True)) for row in others}


@host
@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x * 1.05,
        lambda x: x.at[500, 7].add(3),
        lambda x: x.at[3, 3].set(jnp.nan),
        lambda x: x.at[9].set(jax.lax.stop_gradient(x[9])),
    ],
    ids=["slightly everywhere", "one element", "NaN", "one row's gradient"],
)
def test_a_wrong_result_fails(capsys, fault):
    assert not check([faulty("wrong", fault), RIGHT], None)
    text = capsys.readouterr().out
    assert [row["Verdict"] for row in rows(text).values()] == ["WRONG", "ok"]
    assert "- wrong, errors of the result and each gradient: " in text
    assert text.endswith("1 of 2 calls failed.\n")


def test_integers_are_compared_exactly():
    tokens = np.arange(1000, 1100)
    assert measure.errors([tokens + (tokens < 1005)], [tokens]) == 0.05


@host
def test_an_exception_fails_its_case_alone(capsys, stopwatch):
    assert not check([faulty("broken", refuse), RIGHT], None)
    text = capsys.readouterr().out
    assert [row["Verdict"] for row in rows(text).values()] == ["FAILED", "ok"]
    assert "- broken, jaxkern: RuntimeError: out of memory\n\n" in text


@host
def test_an_exception_in_the_reference_is_not_laid_on_the_kernel(capsys, monkeypatch):
    monkeypatch.setattr(measure.Trial, "reference", refuse)
    assert not check([RIGHT], None)
    assert "- right, the reference: RuntimeError" in capsys.readouterr().out


@host
def test_a_peer_that_cannot_run_fails_nothing(capsys, stopwatch):
    assert check([dataclasses.replace(RIGHT, cudnn=refuse)], None)
    text = capsys.readouterr().out
    row = rows(text)["right"]
    assert row["jaxkern, ms"] == row["XLA, ms"] == "0.250"
    assert row["cuDNN, ms"] == "see below"
    assert "- right, cuDNN: RuntimeError: out of memory" in text


@host
def test_a_profile_without_kernels_costs_only_the_times(capsys):
    assert check([RIGHT], None)
    text = capsys.readouterr().out
    row = rows(text)["right"]
    assert (row["Verdict"], row["jaxkern, ms"]) == ("ok", "see below")
    assert "- right, jaxkern: NoProfileError: JAX's profiler saw no kernel" in text


@host
def test_a_fault_while_timing_fails_the_case(capsys, monkeypatch):
    monkeypatch.setattr(timing, "gpu_milliseconds", refuse)
    assert not check([RIGHT], None)
    assert rows(capsys.readouterr().out)["right"]["Verdict"] == "FAILED"


@host
def test_the_time_is_the_mean_for_which_any_stream_is_busy(monkeypatch):
    def line(name, *milliseconds):
        events = [Fields(start_ns=a * 1e6, end_ns=b * 1e6) for a, b in milliseconds]
        return Fields(name=name, events=events)

    streams = [line("Stream #7", (20, 25), (0, 10), (2, 4)), line("Stream #9", (8, 12), (25, 26))]
    planes = [
        Fields(name="/device:GPU:0", lines=[*streams, line("XLA Modules", (0, 26))]),
        Fields(name="/host:CPU", lines=[line("Stream #7", (0, 99))]),
    ]
    profiles, calls = Fields(from_file=lambda path: Fields(planes=planes)), []
    monkeypatch.setattr(jax.profiler, "ProfileData", profiles)
    milliseconds = timing.gpu_milliseconds(lambda: calls.append(1))
    assert milliseconds * len(calls[1:]) == pytest.approx(18)  # The first call warms up.


@host
def test_the_reference_cannot_stand_in_for_a_kernel(capsys, monkeypatch):
    monkeypatch.setattr(_extension, "local_obstacles", list)
    monkeypatch.setattr(command, "cases", lambda: [RIGHT])
    with pytest.raises(SystemExit, match=r"^1$"):
        command.main(["--check"])
    assert 'cannot run with implementation="cuda"' in capsys.readouterr().out


def test_the_command(tmp_path, implementation):
    arguments = [sys.executable, "-m", "jaxkern", "--check"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert jax.__version__ in done.stdout
    if implementation is None:
        assert done.returncode == 1
        assert "--check needs the kernels" in done.stderr
    else:
        assert done.returncode == 0, done.stdout
        assert list(rows(done.stdout)) == [case.name for case in cases()]
        assert "see below" not in done.stdout
