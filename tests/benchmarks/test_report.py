"""benchmarks/report.py, from a measurement to the pages."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import pytest

import decode_step
import fp8_step
import measure
import moe_step
import report
import train_step
from harness import trial
from harness.results import COPY, OURS, PASSES
from suites import (
    rowwise,
)

DOCS = Path(__file__).parents[2] / "docs"


def test_measurements_fill_every_block_of_every_page(
    fake_clock, fake_machine, quick_compiles, shared_programs, monkeypatch, tmp_path
):
    def negation(group, width):
        case = rowwise.copy((8, width))
        contenders = dict.fromkeys([OURS, "XLA"], jnp.negative)
        return dataclasses.replace(case, group=group, contenders=contenders)

    sweep = [rowwise.copy((8, 64)), negation("negation", 32), negation("negation", 64)]
    # Compiling is slow, so the one case that stands in for most suites is measured once.
    measured = dict(zip(map(id, sweep), trial.measure(sweep, [OURS, "XLA", COPY]), strict=True))
    monkeypatch.setattr(trial, "measure", lambda cases, *_, **__: [measured[id(c)] for c in cases])
    suites = dict.fromkeys(
        [*measure.SUITES, train_step.SUITE, decode_step.SUITE, moe_step.SUITE, fp8_step.SUITE],
        lambda: sweep[1:2],
    )
    monkeypatch.setattr(measure, "SUITES", suites | {"rows-widths": lambda: sweep})
    measure.main(["--output", str(tmp_path / "run.json")])

    docs = shutil.copytree(DOCS, tmp_path / "docs", ignore=shutil.ignore_patterns("*.svg"))
    monkeypatch.setattr(report, "_DOCS", docs)
    report.main(["--results", str(tmp_path)])
    pages = {page: page.read_text("utf-8") for page in docs.rglob("*.md")}
    text = "".join(pages.values())
    assert "Test card; jax 1." in text
    assert "| XLA | forward | 1 of 1 | 1.00x | 1.00x (negation, 32) |" in text
    assert "| negation | forward | 2 of 2 | 71% | 50% (32) |" in text
    assert "-->\n<!-- end -->" not in text
    for chart in ("attention-dense.svg", "rows-widths.svg"):
        (page,) = (page for page in pages if f" {Path(chart).stem} -->\n\n![" in pages[page])
        assert (page.parent / chart).exists()


def test_a_nested_page_and_its_chart_come_out_the_same_every_time(monkeypatch, tmp_path):
    outcomes = {name: {OURS: {"ms": 2}} for name in PASSES}
    row = {"group": "g", "label": "a", "work": dict.fromkeys(PASSES, 6e9), "unit": "TB/s"}
    run = {"gpu": "card", "versions": {}, "suites": {"s": [row | {"outcomes": outcomes}]}}
    (tmp_path / "run.json").write_text(json.dumps(run))
    (folder := tmp_path / "guide" / "deep").mkdir(parents=True)
    (folder / "page.md").write_text("<!-- bars s -->\n<!-- end -->\n")
    monkeypatch.setattr(report, "_DOCS", tmp_path)

    def reported():
        report.main(["--results", str(tmp_path)])
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    first = reported()
    assert first.keys() == {"page.md", "s.svg"}
    assert b"](s.svg)" in first["page.md"]
    assert reported() == first


def test_the_report_leaves_an_empty_block_until_its_suite_is_measured(tmp_path, capsys):
    page, text = tmp_path / "page.md", "<!-- times new-suite -->\n<!-- end -->\n"
    page.write_text(text)
    report.main(["--results", str(tmp_path), "--page", str(page)])
    assert page.read_text() == text
    assert "new-suite is not measured" in capsys.readouterr().err


def test_the_report_names_a_suite_whose_results_are_gone(tmp_path):
    (page := tmp_path / "page.md").write_text("<!-- times old-suite -->\n| 1 |\n<!-- end -->\n")
    with pytest.raises(SystemExit, match="holds old-suite"):
        report.main(["--results", str(tmp_path), "--page", str(page)])
