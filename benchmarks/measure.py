"""Measures jaxkern beside its peers on a GPU, and writes the results as JSON."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import recording, tables, trial
from harness.results import BASELINES, COPY, OURS, PEERS
from suites import (
    attention,
    attention_options,
    block_masks,
    gemm,
    interleaved,
    kv_cache,
    pointwise,
    quantization,
    rowwise,
    sampling,
    weight_formats,
)

_FAMILIES = (
    attention,
    attention_options,
    block_masks,
    interleaved,
    rowwise,
    pointwise,
    kv_cache,
    sampling,
    quantization,
    weight_formats,
    gemm,
)
SUITES = {name: cases for family in _FAMILIES for name, cases in family.SUITES.items()}
# The tables printed at the end, where `summary` does not say most about a suite.
OVERVIEWS = {
    "attention-activations": [tables.accuracy],
    "attention-memory": [tables.memory],
    "attention-models": [tables.times],
    "attention-options": [tables.times],
    "attention-portable": [tables.times, tables.summary],
    "attention-rules": [tables.times],
    "attention-short": [tables.fastest],
    "attention-wide": [tables.speed, tables.memory],
    "building-masks": [tables.times, tables.memory],
    "experts": [tables.speed, tables.memory, tables.accuracy],
    "experts-decoding": [tables.times],
    "fp8": [tables.times, tables.memory, tables.accuracy],
    "mlp": [tables.times, tables.memory],
    "interleaved": [tables.times, tables.bandwidth],
    "rows-linear-loss": [tables.summary, tables.memory],
    "rows-shapes": [tables.families],
    "rows-small": [tables.fastest],
    "rows-widths": [tables.ceiling],
    "pointwise-forms": [tables.times],
    "pointwise": [tables.fastest, tables.bandwidth],
    **{
        name: [tables.fastest]
        for name in (
            "pointwise-variants",
            *kv_cache.SUITES,
            *sampling.SUITES,
            *quantization.SUITES,
            *weight_formats.SUITES,
        )
    },
}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="may be empty")
    parser.add_argument(
        "--no-oracle", action="store_true", help="only check that values are finite"
    )
    parser.add_argument("--match", default="", help="a regular expression that selects shapes")
    parser.add_argument("--kernels", action="store_true", help="print the time of each kernel")
    parser.add_argument("--output", type=Path, help="the JSON file, rewritten after every shape")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_arguments(argv)
    run = recording.describe_machine()
    if options.no_oracle:
        run["unchecked"] = True
    selected = [
        (suite, case)
        for suite in options.suites
        for case in SUITES[suite]()
        if re.search(options.match, f"{case.group}, {case.label}")
    ]
    if not selected:
        sys.exit(
            f"error: no shape matches {options.match!r}; one is named 'head size 64, 1k causal'"
        )
    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)

    print(f"{tables.machine(run)}\nCompiling {len(selected)} shapes...", flush=True)
    measurements = trial.measure(
        [case for _, case in selected],
        [OURS, *options.peers, *BASELINES, COPY],
        with_oracle=not options.no_oracle,
    )
    for (suite, _), row in zip(selected, measurements, strict=True):
        run["suites"].setdefault(suite, []).append(row)
        recording.print_row(row, with_kernels=options.kernels)
        recording.save(run, options.output)

    for suite, measured in run["suites"].items():
        for table in OVERVIEWS.get(suite, [tables.summary]):
            print(f"\n{suite}\n{table(measured)}")
    recording.exit_if_ours_failed(run)


if __name__ == "__main__":
    main()
