"""How the harness checks and times contenders. A fake clock stands in for CUPTI."""

import dataclasses
import itertools
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measure
from harness import tables, timing, trial
from harness.case import Case, array
from harness.results import COPY, FORWARD, OURS, PASSES, TRAINING
from suites import (
    attention,
    rowwise,
)

pytestmark = pytest.mark.usefixtures("quick_compiles", "shared_programs")


def small_case(contenders, oracle=jnp.multiply):
    x = array((2, 8))
    return Case("g", "a", {"x": x, "y": x}, {"output": x}, contenders, oracle, None, "ms")


def outcomes_of(contenders, **options):
    (row,) = trial.measure([small_case(contenders, **options)], list(contenders))
    return row["outcomes"]


def test_wrong_values_are_marked_and_all_that_runs_is_timed(fake_clock):
    def refuses(x, y):
        raise NotImplementedError("odd length\nand a long trace")

    outcomes = outcomes_of(
        {
            "right": jnp.multiply,
            "refuses": refuses,
            "other values": jnp.add,
            "nan": lambda x, y: x * y * jnp.nan,
            "lost gradient": lambda x, y: x * jax.lax.stop_gradient(y),
        }
    )
    right = {
        p: [name for name in outcomes[p] if "failure" not in outcomes[p][name]] for p in PASSES
    }
    assert right == {FORWARD: ["right", "lost gradient"], TRAINING: ["right"]}
    training = outcomes[TRAINING]
    assert [name for name in training if "ms" not in training[name]] == ["refuses"]
    assert training["right"]["ms"] == 1.25
    assert list(training["right"]["errors"]) == ["output", "x", "y"]
    assert training["refuses"] == {
        "failure": "refused",
        "reason": "NotImplementedError: odd length",
    }
    assert training["lost gradient"]["failure"] == "wrong"
    assert training["lost gradient"]["reason"] == "relative error of 1.0e+00 in y"


def test_an_operation_without_a_derivative_is_checked_and_timed_forward(fake_clock):
    def negate(x):
        return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    contenders = {OURS: negate, "XLA": jnp.abs}
    case = dataclasses.replace(rowwise.copy((2, 8)), group="g", contenders=contenders)
    (row,) = trial.measure([dataclasses.replace(case, passes=(FORWARD,), unit="ms")], contenders)
    assert list(row["outcomes"]) == [FORWARD]
    assert "| 1.250 | XLA | 1.250† | 1.00x |" in tables.times([row])
    assert "| output | 0.00e+00 | wrong |" in tables.accuracy([row])


def test_a_broken_oracle_costs_only_its_own_shape(fake_clock):
    good = rowwise.copy((2, 8))
    broken = dataclasses.replace(good, oracle=lambda x: 1 / 0)
    first, second = trial.measure([broken, good], [COPY])
    assert "ZeroDivisionError" in first["outcomes"][FORWARD][COPY]["reason"]
    assert second["outcomes"][FORWARD][COPY]["ms"] == 1.25


def test_a_case_has_its_own_environment_and_executables(monkeypatch):
    monkeypatch.delenv("JAXKERN_PORTABLE", raising=False)
    traced, ran = [], {}

    def negate(x):
        traced.append(os.environ.get("JAXKERN_PORTABLE"))
        return -x

    def trace_kernels(program, arguments):
        executable = program.runtime_executable()
        ran.setdefault(executable, set()).add(os.environ.get("JAXKERN_PORTABLE"))
        return [timing.Kernel("main", 1.0)]

    monkeypatch.setattr(timing, "trace_kernels", trace_kernels)
    usual = dataclasses.replace(rowwise.copy((2, 8)), contenders={OURS: negate, "cuDNN": negate})
    list(trial.measure([attention.forced_portable(usual, {}), usual], [OURS]))
    assert traced == ["1", "1", None, None]
    assert list(ran.values()) == [{"1"}, {"1"}, {None}, {None}]


def test_without_the_oracle_finite_values_are_timed(fake_clock):
    contenders = {"other values": jnp.square, "nan": lambda x: x * jnp.nan}
    case = dataclasses.replace(rowwise.copy((2, 8)), contenders=contenders, oracle=lambda x: 1 / 0)
    (row,) = trial.measure([case], list(contenders), with_oracle=False)
    assert row["outcomes"][TRAINING]["other values"].keys() == {"temporary_bytes", "ms", "kernels"}
    assert row["outcomes"][TRAINING]["nan"]["failure"] == "wrong"


def test_a_case_without_an_oracle_must_be_finite_and_is_not_timed():
    contenders = {"right": jnp.multiply, "nan": lambda x, y: x * y * jnp.nan}
    outcomes = outcomes_of(contenders, oracle=None)[TRAINING]
    assert list(outcomes["right"]) == ["temporary_bytes"]
    assert outcomes["nan"]["failure"] == "wrong"


def test_contenders_run_round_robin_and_the_median_counts(monkeypatch):
    order = []
    times = {"a": iter([9, 1, 2, 30, 4, 3, 8]), "b": itertools.repeat(5)}

    def trace_kernels(name, arguments):
        order.append(name)
        return [timing.Kernel(name, next(times[name]))]

    monkeypatch.setattr(timing, "trace_kernels", trace_kernels)
    runs = timing.median_runs({"a": ("a", []), "b": ("b", [])})
    assert runs == {"a": [("a", 4)], "b": [("b", 5)]}
    assert "".join(order) == "abbaabbaabbaab"


def test_our_own_failure_is_recorded_and_fails_the_run(
    fake_clock, fake_machine, monkeypatch, tmp_path
):
    case = small_case({OURS: jnp.add})
    monkeypatch.setattr(measure, "SUITES", {"suite": lambda: [case]})
    with pytest.raises(SystemExit, match="jaxkern failed on g, a"):
        measure.main(["--output", str(tmp_path / "run.json")])
    (row,) = json.loads((tmp_path / "run.json").read_text())["suites"]["suite"]
    assert row["outcomes"][FORWARD][OURS]["failure"] == "wrong"


def test_arguments_drawn_alone_are_those_that_are_measured(monkeypatch):
    timed = []
    monkeypatch.setattr(timing, "median_runs", lambda calls: timed.append(calls[OURS][1]) or {})
    given = np.arange(16).reshape(2, 8).astype(jnp.bfloat16)
    case = small_case({OURS: jnp.multiply})
    case = dataclasses.replace(case, given={"y": given}, from_normal={"x": jnp.abs})
    list(trial.measure([case], [OURS], with_oracle=False))
    x, y, cotangent = map(np.float32, trial.draw_arguments(case))
    assert cotangent.min() < 0 < x.min()
    np.testing.assert_array_equal(y, np.float32(given))
    np.testing.assert_array_equal([x, y, cotangent], np.float32(timed[-1]))
