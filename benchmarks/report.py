"""Rewrites the tables and charts of the performance page from measured results. Needs no GPU.

In the page, `<!-- speed attention-dense -->` ... `<!-- end -->` holds the `speed` table of the
suite `attention-dense`. The other kinds are `machine`, the charts `bars` and `curves`, and the
rest of `tables.BY_NAME`. A block stays empty until its suite is first measured.
"""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import chart
import tables
from results import Run

_HERE = Path(__file__).resolve().parent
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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=_HERE / "measured", help="a folder of JSON")
    parser.add_argument("--page", type=Path, default=_HERE.parent / "docs" / "performance.md")
    options = parser.parse_args(argv)
    runs = load_runs(options.results)

    def rewrite(block: re.Match[str]) -> str:
        opening, kind, suite, figures, closing = block.groups()
        if suite not in runs and not figures.strip():
            print(f"warning: {suite} is not measured, so its {kind} stays empty", file=sys.stderr)
            return block[0]
        if suite not in runs:
            sys.exit(f"error: no file in {options.results} holds {suite}; run measure.py for it")
        return f"{opening}\n{render(kind, suite, runs[suite], options.page.parent)}\n\n{closing}"

    page = _BLOCK.sub(rewrite, options.page.read_text(encoding="utf-8"))
    options.page.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
