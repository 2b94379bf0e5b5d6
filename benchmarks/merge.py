"""Puts the suites of a run into a results file, in place of those with the same names."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from harness.results import Run

_MEASURED = Path(__file__).resolve().parent / "measured" / "h100.json"


def _machine(run: Run) -> dict[str, str]:
    return {"GPU": run["gpu"], **run["versions"]}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="what a benchmark wrote with --output")
    parser.add_argument("--into", type=Path, default=_MEASURED)
    options = parser.parse_args(argv)
    new: Run = json.loads(options.run.read_text())
    kept: Run = json.loads(options.into.read_text())

    if new.get("unchecked"):
        sys.exit(f"error: {options.run} was measured with --no-oracle; measure it again without")
    # A file names one machine, which the page prints above each of its suites.
    for name, value in _machine(new).items():
        if (kept_value := _machine(kept).get(name, value)) != value:
            sys.exit(
                f"error: {name} is {value} in {options.run} but {kept_value} in {options.into}; "
                "keep the run as a file of its own in the same folder"
            )

    for suite, rows in new["suites"].items():
        print(f"{suite}: {len(rows)} shapes in place of {len(kept['suites'].get(suite, []))}")
    kept["versions"] |= new["versions"]
    kept["suites"] |= new["suites"]
    options.into.write_text(json.dumps(kept) + "\n")


if __name__ == "__main__":
    main()
