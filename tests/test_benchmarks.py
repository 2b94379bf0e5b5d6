"""The benchmark's checks, bookkeeping and report. A fake clock stands in for CUPTI."""

import dataclasses
import functools
import itertools
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import attention
import harness
import jaxkern as jk
import measure
import report
import results
import timing
from results import FORWARD, OURS, TRAINING

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"

ours = functools.partial(jk.dot_product_attention, is_causal=True, implementation="xla")
plain = functools.partial(jax.nn.dot_product_attention, is_causal=True)


def small_case(contenders, **options):
    case = attention.case("size 16", "33", (2, 33, 4, 16), key_heads=2, causal=True, **options)
    return dataclasses.replace(case, contenders=contenders)


def outcomes_of(contenders, **options):
    (row,) = harness.measure([small_case(contenders, **options)], list(contenders))
    return row["outcomes"]


@pytest.fixture
def fake_clock(monkeypatch):
    kernels = [timing.Kernel("prepare", 0.25), timing.Kernel("main", 1.0)]
    monkeypatch.setattr(timing, "trace_kernels", lambda program, arguments: kernels)


def test_only_right_values_are_timed(fake_clock):
    def refuses(query, key, value):
        raise NotImplementedError("odd length\nand a long trace")

    outcomes = outcomes_of(
        {
            "right": ours,
            "refuses": refuses,
            "not causal": jax.nn.dot_product_attention,
            "nan": lambda q, k, v: plain(q, k, v) * jnp.nan,
            "no key gradient": lambda q, k, v: plain(q, jax.lax.stop_gradient(k), v),
        }
    )
    timed = {p: [name for name in outcomes[p] if "ms" in outcomes[p][name]] for p in outcomes}
    assert timed == {FORWARD: ["right", "no key gradient"], TRAINING: ["right"]}
    training = outcomes[TRAINING]
    assert training["right"]["ms"] == 1.25
    assert list(training["right"]["errors"]) == ["output", "query", "key", "value"]
    assert training["refuses"] == {
        "failure": "refused",
        "reason": "NotImplementedError: odd length",
    }
    assert training["no key gradient"] == {
        "failure": "wrong",
        "reason": "relative error of 1.0e+00 in key",
    }


def test_a_case_without_an_oracle_must_be_finite_and_is_not_timed():
    contenders = {"right": plain, "nan": lambda q, k, v: plain(q, k, v) * jnp.nan}
    outcomes = outcomes_of(contenders, timed=False)[TRAINING]
    assert list(outcomes["right"]) == ["temporary_bytes"]
    assert outcomes["nan"]["failure"] == "wrong"


def test_contenders_take_turns_and_the_median_counts(monkeypatch):
    order = []
    times = {"a": iter([9, 1, 2, 30, 4, 3, 8]), "b": itertools.repeat(5)}

    def trace_kernels(name, arguments):
        order.append(name)
        return [timing.Kernel(name, next(times[name]))]

    monkeypatch.setattr(timing, "trace_kernels", trace_kernels)
    runs = timing.median_runs({"a": ("a", []), "b": ("b", [])})
    assert runs == {"a": [("a", 4)], "b": [("b", 5)]}
    assert "".join(order) == "abbaabbaabbaab"


def test_speedup_covers_the_shapes_that_both_ran():
    def row(label, ms, peer):
        outcomes = {FORWARD: {OURS: {"ms": ms}, "peer": peer}}
        return {"group": "g", "label": label, "work": {FORWARD: 6e9}, "outcomes": outcomes}

    rows = [row("a", 1, {"ms": 8}), row("b", 2, {"ms": 1}), row("c", 1, {"failure": "refused"})]
    assert results.rate(rows[1], FORWARD, OURS) == 3
    assert results.speedup(rows, FORWARD, "peer") == (2, pytest.approx(2), 0.5, "g, b")


def test_the_dense_grid_has_20_shapes_of_16k_tokens():
    cases = attention.dense()
    assert len({(case.group, case.label) for case in cases}) == 20
    assert {case.output.shape[0] * case.output.shape[1] for case in cases} == {16384}
    assert cases[0].work == {FORWARD: 2**37, TRAINING: 3.5 * 2**37}
    assert cases[3].work[FORWARD] == 2**36


def test_measurements_fill_every_block_of_the_page(fake_clock, monkeypatch, tmp_path):
    case = small_case({OURS: ours, "XLA": plain})
    run = {"gpu": "Test card", "versions": {"jax": "1"}, "suites": {}}
    monkeypatch.setattr(measure, "describe_machine", lambda: run)
    monkeypatch.setattr(measure, "SUITES", dict.fromkeys(measure.SUITES, lambda: [case]))
    measure.main(["--output", str(tmp_path / "run.json")])

    page = Path(shutil.copy(PAGE, tmp_path))
    arguments = ["--results", str(tmp_path), "--page", str(page)]
    report.main(arguments)
    text, chart = page.read_text("utf-8"), (tmp_path / "attention-dense.svg").read_bytes()
    assert "Test card; jax 1." in text
    assert "| XLA | forward | 1 of 1 | 1.00x | 1.00x (size 16, 33 causal) |" in text
    assert "-->\n<!-- end -->" not in text

    report.main(arguments)
    assert page.read_text("utf-8") == text
    assert (tmp_path / "attention-dense.svg").read_bytes() == chart


def test_our_own_failure_is_recorded_and_fails_the_run(fake_clock, monkeypatch, tmp_path):
    case = small_case({OURS: jax.nn.dot_product_attention, "XLA": plain})
    monkeypatch.setattr(
        measure, "describe_machine", lambda: {"gpu": "", "versions": {}, "suites": {}}
    )
    monkeypatch.setattr(measure, "SUITES", {"suite": lambda: [case]})
    with pytest.raises(SystemExit, match="jaxkern failed on size 16, 33 causal"):
        measure.main(["--output", str(tmp_path / "run.json")])
    (row,) = json.loads((tmp_path / "run.json").read_text())["suites"]["suite"]
    assert row["outcomes"][FORWARD][OURS]["failure"] == "wrong"


def test_the_report_names_a_suite_that_was_not_measured(tmp_path):
    page = shutil.copy(PAGE, tmp_path)
    with pytest.raises(SystemExit, match="holds attention-dense"):
        report.main(["--results", str(tmp_path), "--page", str(page)])
