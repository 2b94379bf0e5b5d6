"""Rewrites the tables and charts of the pages under docs/ from measured results. Needs no GPU.

In a page, `<!-- speed attention-dense -->` ... `<!-- end -->` holds the `speed` table of the
suite `attention-dense`. The other kinds are `machine`, the charts `bars` and `curves`, and the
rest of `tables.BY_NAME`. A chart is saved beside its page. A block stays empty until its suite
is first measured.
"""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import chart, tables
from harness.results import Run

_HERE = Path(__file__).resolve().parent
_DOCS = _HERE.parent / "docs"
_BLOCK = re.compile(r"(<!-- (\w+) ([\w-]+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)
_CHARTS = {
    "bars": (chart.bars, "Throughput of each contender, by shape"),
    "curves": (chart.curves, "Bandwidth against row width, beside a copy's"),
}


def load_runs(folder: Path) -> dict[str, Run]:
    """The run that measured each suite."""
    runs: dict[str, Run] = {}
    for path in sorted(folder.glob("*.json")):
        run: Run = json.loads(path.read_text())
        if repeated := runs.keys() & run["suites"].keys():
            sys.exit(f"error: {path} and another file both hold {', '.join(repeated)}; keep one")
        runs |= dict.fromkeys(run["suites"], run)
    return runs


def render(kind: str, suite: str, run: Run, folder: Path) -> str:
    rows = run["suites"][suite]
    if kind == "machine":
        return tables.machine(run)
    if kind in _CHARTS:
        draw, description = _CHARTS[kind]
        chart.save(draw(rows), tables.machine(run), folder / f"{suite}.svg")
        return f"![{description}]({suite}.svg)"
    return tables.BY_NAME[kind](rows)


def fill(page: Path, runs: dict[str, Run]) -> None:
    def rewrite(block: re.Match[str]) -> str:
        opening, kind, suite, figures, closing = block.groups()
        if suite not in runs and not figures.strip():
            print(f"warning: {suite} is not measured, so its {kind} stays empty", file=sys.stderr)
            return block[0]
        if suite not in runs:
            sys.exit(f"error: no result holds {suite}, which {page} shows; run measure.py for it")
        return f"{opening}\n{render(kind, suite, runs[suite], page.parent)}\n\n{closing}"

    text = page.read_text(encoding="utf-8")
    if (filled := _BLOCK.sub(rewrite, text)) != text:
        page.write_text(filled, encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=_HERE / "measured", help="a folder of JSON")
    every_page = sorted(_DOCS.rglob("*.md"))
    parser.add_argument("--page", type=Path, nargs="+", default=every_page, help="only these")
    options = parser.parse_args(argv)
    runs = load_runs(options.results)
    for page in options.page:
        fill(page, runs)


if __name__ == "__main__":
    main()
