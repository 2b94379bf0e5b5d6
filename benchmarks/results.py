"""The format of a results file, and the figures derived from it."""

import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict

OURS = "jaxkern"
PEERS = ("cuDNN", "FA3", "XLA")
FORWARD = "forward"
TRAINING = "forward and backward"
PASSES = (FORWARD, TRAINING)


class Outcome(TypedDict, total=False):
    """One contender on one pass: a failure with its reason, or measurements."""

    failure: Literal["refused", "wrong"]
    reason: str
    temporary_bytes: int
    errors: dict[str, float]  # Of the output, and of the gradient of each input.
    ms: float
    kernels: list[tuple[str, float]]


class Row(TypedDict):
    group: str
    label: str
    work: dict[str, float]
    unit: str
    outcomes: dict[str, dict[str, Outcome]]  # By pass, then by contender.


class Run(TypedDict):
    gpu: str
    versions: dict[str, str]
    suites: dict[str, list[Row]]


class Speedup(NamedTuple):
    shapes: int
    geometric_mean: float
    worst: float
    worst_shape: str


def title(row: Row) -> str:
    return f"{row['group']}, {row['label']}"


def contenders(rows: Sequence[Row]) -> list[str]:
    present = {name for row in rows for name in row["outcomes"][FORWARD]}
    return [name for name in (OURS, *PEERS) if name in present]


def rate(row: Row, pass_name: str, contender: str) -> float | None:
    """Throughput in the row's unit, if the contender was timed."""
    ms = row["outcomes"][pass_name].get(contender, {}).get("ms")
    return row["work"][pass_name] / ms / 1e9 if ms else None


def speedup(rows: Sequence[Row], pass_name: str, peer: str) -> Speedup | None:
    """Our speed over a peer's, on the shapes where both were timed."""
    ratios = [
        (ours / theirs, title(row))
        for row in rows
        if (ours := rate(row, pass_name, OURS)) and (theirs := rate(row, pass_name, peer))
    ]
    if not ratios:
        return None
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
    return Speedup(len(ratios), mean, *min(ratios))
