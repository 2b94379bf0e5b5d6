"""What a command does with its run: names the machine, prints rows, saves them, and exits."""

import importlib.metadata
import json
import sys
from pathlib import Path

import jax

from harness import tables
from harness.results import OURS, PASSES, Row, Run, contenders, outcome, title


def describe_machine() -> Run:
    device = jax.devices()[0]
    if device.platform != "gpu":
        sys.exit(f"error: the benchmark needs an NVIDIA GPU, but JAX runs on {device.platform}")
    wanted = (
        "jaxkern",
        "jax",
        "nvidia-cudnn-cu12",
        "nvidia-cudnn-cu13",
        "flash-attn3-jax",
        "tokamax",
        "torch",
    )
    versions = {
        name: package.version
        for name in wanted
        for package in importlib.metadata.distributions(name=name)
    }
    return {"gpu": device.device_kind, "versions": versions, "suites": {}}


def print_row(row: Row, *, with_kernels: bool) -> None:
    cells = (
        f"{name} " + "/".join(tables.speed_cell(row, each, name) for each in row["outcomes"])
        for name in contenders([row])
    )
    print(f"{title(row):<52}", *(f"{cell:<17}" for cell in cells), row["unit"], flush=True)
    for pass_name, outcomes in row["outcomes"].items():
        for name, measured in outcomes.items():
            if "failure" in measured:
                print(f"  {name}, {pass_name}: {measured['reason']}")
            if with_kernels and "kernels" in measured:
                print(f"  {name}, {pass_name}:")
                for kernel, ms in measured["kernels"]:
                    print(f"{ms:12.4f} ms  {kernel}")


def save(run: Run, path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(run) + "\n")


def exit_if_ours_failed(run: Run) -> None:
    failures = [
        title(row)
        for rows in run["suites"].values()
        for row in rows
        if any("failure" in outcome(row, pass_name, OURS) for pass_name in PASSES)
    ]
    if failures:
        sys.exit(f"error: {OURS} failed on {'; '.join(failures)}")
