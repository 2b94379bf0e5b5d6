"""The README and the docs: snippets run as written, links lead somewhere, figures are measured."""

import collections
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxkern as jk
import report

ROOT = Path(__file__).parents[2]
# Its snippets are signatures.
REFERENCE = ROOT / "docs/api.md"


def snippets(page):
    text = page.read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


PAGES = [ROOT / "README.md", *sorted(x for x in ROOT.glob("docs/*.md") if x != REFERENCE)]


@pytest.mark.parametrize("page", [x for x in PAGES if snippets(x)], ids=lambda page: page.name)
def test_snippets_run(quick_compiles, page):
    # A page may set a mesh for good, which must not reach the next test.
    with jax.set_mesh(None):
        exec("\n".join(snippets(page)), {})


@pytest.mark.parametrize("groups", [2, 4, 12])
def test_from_deepspeed_reads_the_scales_that_deepspeed_uses(groups):
    page = {}
    exec("\n".join(snippets(ROOT / "docs/migration.md")), page)
    weight = np.random.default_rng(0).normal(size=(12, 8)) * np.arange(1, 13)[:, None]
    # The whole weight's scales, then those of each half, poured into three columns.
    parts = [np.abs(x).reshape(groups, -1).max(1) / 127 for x in (weight, *np.split(weight, 2))]
    step = parts[0].repeat(12 // groups)[:, None]
    values, scales = np.int8(np.round(weight / step)), np.float32(parts).reshape(groups, 3)
    converted = page["from_deepspeed"](values, scales, np.float32)
    np.testing.assert_allclose(jk.dequantize(converted).T, values * step, rtol=1e-6)


def test_guides_have_snippets():
    guides = ("flax", "inference", "migration", "quantization", "ring-attention", "sharding")
    assert [name for name in guides if not snippets(ROOT / f"docs/{name}.md")] == []


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in (*PAGES, REFERENCE):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [x.name for x in ROOT.glob("docs/*.md") if f"(docs/{x.name})" not in readme] == []


def test_each_table_and_chart_stands_once():
    blocks = (x for page in PAGES for x in re.findall(r"<!-- (\w+) ([\w-]+) -->", prose(page)))
    counts = collections.Counter(block for block in blocks if block[0] != "machine")
    assert set(counts.values()) == {1}, counts


def test_tables_hold_what_was_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(report.chart, "save", lambda *_: None)
    report.main(["--page", *(shutil.copy(page, tmp_path) for page in PAGES)])
    stale = [x.name for x in PAGES if (tmp_path / x.name).read_bytes() != x.read_bytes()]
    assert stale == [], "run benchmarks/report.py"
