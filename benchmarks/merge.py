"""Puts the suites of a run into its GPU's results file, in place of those with the same names.

A new GPU gets a file named after it, such as h200.json. The folder's other files give up the
run's suites, so that each suite has one result.
"""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from harness.results import Run

_MEASURED = Path(__file__).resolve().parent / "measured"


def _machine(run: Run) -> dict[str, str]:
    return {"GPU": run["gpu"], **run["versions"]}


def _difference(new: Run, kept: Run) -> tuple[str, str, str] | None:
    """The first part of the machine in which two runs differ, and its value in each."""
    for name, value in _machine(new).items():
        if (kept_value := _machine(kept).get(name, value)) != value:
            return name, value, kept_value
    return None


def _destination(new: Run, files: dict[Path, Run], folder: Path) -> Path:
    if of_this_gpu := [path for path, kept in files.items() if kept["gpu"] == new["gpu"]]:
        return min(of_this_gpu, key=lambda path: _difference(new, files[path]) is not None)
    words = [word for word in re.findall(r"[a-z0-9]+", new["gpu"].lower()) if word != "nvidia"]
    model = next((i for i, word in enumerate(words) if re.search(r"\d", word)), len(words))
    # The rest of the name tells an H100 PCIe from the H100 that already has a file.
    for name in (words[: model + 1], words):
        if not (path := folder / f"{'-'.join(name)}.json").exists():
            return path
    sys.exit(f"error: {path} holds no results of the {new['gpu']}; rename it")


def _write(path: Path, run: Run) -> None:
    if run["suites"]:
        path.write_text(json.dumps(run) + "\n")
    else:
        path.unlink(missing_ok=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="what a benchmark wrote with --output")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--results", type=Path, default=_MEASURED, help="a folder of JSON")
    where.add_argument("--into", type=Path, help="change this file and no other")
    options = parser.parse_args(argv)
    new: Run = json.loads(options.run.read_text())
    if new.get("unchecked"):
        sys.exit(f"error: {options.run} was measured with --no-oracle; measure it again without")

    paths = [options.into] if options.into else sorted(options.results.glob("*.json"))
    files: dict[Path, Run] = {path: json.loads(path.read_text()) for path in paths}
    into = options.into or _destination(new, files, options.results)
    kept = files.pop(into, {"gpu": new["gpu"], "versions": {}, "suites": {}})
    # A file names one machine, which the page prints above each of its suites.
    if difference := _difference(new, kept):
        name, value, kept_value = difference
        sys.exit(
            f"error: {name} is {value} in {options.run} but {kept_value} in {into}; "
            "copy the run into the same folder as a file of its own, and merge that copy"
        )

    for suite, rows in new["suites"].items():
        before = len(kept["suites"].get(suite, []))
        print(f"{suite}: {len(rows)} shapes in place of {before} in {into.name}")
    kept["versions"] |= new["versions"]
    kept["suites"] |= new["suites"]
    _write(into, kept)
    for path, other in files.items():
        if superseded := [suite for suite in other["suites"] if suite in new["suites"]]:
            print(f"{', '.join(superseded)}: removed from {path.name}")
            for suite in superseded:
                del other["suites"][suite]
            _write(path, other)


if __name__ == "__main__":
    main()
