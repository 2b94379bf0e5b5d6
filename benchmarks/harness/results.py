"""The format of a results file, and the figures derived from it."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, NotRequired, TypedDict

OURS = "jaxkern"
PEERS = ("cuDNN", "FA3", "XLA", "Tokamax Mosaic", "Tokamax Triton", "FA2", "FlexAttention")
# jaxkern's own causal kernel: beside a call that gets the same values from a dense mask, and
# beside one with another option, whose values differ.
CAUSAL_FLAG = "is_causal"
PLAIN = "plain kernel"
# The same values from weights that are not quantized, and from a cache that is not paged.
DENSE_WEIGHTS = "bfloat16 weights"
CONTIGUOUS = "contiguous"
# And from a cache that is not fp8, and without `batch_invariant`.
WIDE_CACHE, DEFAULT = "bfloat16 cache", "default"
# Top-p in plain JAX.
SORTING = "sorting"
# The same layer of ours without `fp8=True`.
WITHOUT_FP8 = "bfloat16"
# The same attention without a `BlockMask`, and with a window of Python ints.
DENSE_MASK, STATIC_WINDOW = "dense mask", "static window"
BASELINES = (
    WITHOUT_FP8,
    CAUSAL_FLAG,
    PLAIN,
    DENSE_WEIGHTS,
    CONTIGUOUS,
    WIDE_CACHE,
    DEFAULT,
    SORTING,
    DENSE_MASK,
    STATIC_WINDOW,
)
# These do the same kind of work on other values, and so are not checked.
UNCHECKED = (PLAIN, SORTING)
# The contender, in a row of its own, that measures the memory's bandwidth.
COPY = "copy"
FORWARD = "forward"
TRAINING = "forward and backward"
PASSES = (FORWARD, TRAINING)


class Outcome(TypedDict, total=False):
    """One contender on one pass. Wrong values leave out the errors, a refusal every measurement."""

    failure: Literal["refused", "wrong"]
    reason: str
    temporary_bytes: int
    compile_seconds: float
    errors: dict[str, float]  # Of each output, and of the gradient of each input.
    ms: float
    kernels: list[tuple[str, float]]


class Row(TypedDict):
    family: str
    group: str
    label: str
    work: dict[str, float] | None
    unit: str
    outcomes: dict[str, dict[str, Outcome]]  # By each pass that it has, then by contender.


class Run(TypedDict):
    gpu: str
    versions: dict[str, str]
    suites: dict[str, list[Row]]
    unchecked: NotRequired[bool]  # Timed without the oracle.


class Ratios(NamedTuple):
    count: int
    geometric_mean: float
    worst: float
    worst_shape: str


def title(row: Row) -> str:
    return f"{row['group']}, {row['label']}"


def swept_width(row: Row) -> int:
    return int(row["label"].replace(",", ""))


def split(rows: Sequence[Row], field: Literal["family", "group"]) -> dict[str, list[Row]]:
    return {row[field]: [other for other in rows if other[field] == row[field]] for row in rows}


def contenders(rows: Sequence[Row]) -> list[str]:
    present = {name for row in rows for outcomes in row["outcomes"].values() for name in outcomes}
    return [name for name in (OURS, *PEERS, *BASELINES, COPY) if name in present]


def outcome(row: Row, pass_name: str, contender: str) -> Outcome:
    return row["outcomes"].get(pass_name, {}).get(contender, {})


def milliseconds(row: Row, pass_name: str, contender: str) -> float | None:
    """The time that counts: a peer's does even when its values are wrong, but ours does not."""
    measured = outcome(row, pass_name, contender)
    return None if contender == OURS and "failure" in measured else measured.get("ms")


def fastest_rival(row: Row, pass_name: str) -> str | None:
    times = ((milliseconds(row, pass_name, name), name) for name in (*PEERS, *BASELINES))
    return min(((ms, name) for ms, name in times if ms), default=(None, None))[1]


def rate(row: Row, pass_name: str, contender: str) -> float | None:
    """The row's work, in 10^12 a second, if the contender's time counts."""
    ms = milliseconds(row, pass_name, contender)
    return row["work"][pass_name] / ms / 1e9 if ms and row["work"] else None


def copy_rate(rows: Sequence[Row]) -> float | None:
    return next(filter(None, (rate(row, FORWARD, COPY) for row in rows)), None)


def summarize(ratios: Iterable[tuple[float, str]]) -> Ratios | None:
    """Takes each ratio with the name of its shape."""
    if not (ratios := list(ratios)):
        return None
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
    return Ratios(len(ratios), mean, *min(ratios))


def speedup(rows: Sequence[Row], passes: Sequence[str], peer: str) -> Ratios | None:
    """Our speed over a peer's, on the shapes where both were timed."""
    return summarize(
        (theirs / ours, title(row) if len(passes) == 1 else f"{title(row)}, {pass_name}")
        for row in rows
        for pass_name in passes
        if (ours := milliseconds(row, pass_name, OURS))
        and (theirs := milliseconds(row, pass_name, peer))
    )


def error_ratio(rows: Sequence[Row], passes: Sequence[str], peer: str) -> tuple[float, str] | None:
    """The largest ratio of our error to a peer's, over shapes and arrays, and where it is."""
    ratios = (
        (ours / theirs, f"{title(row)}: {array}")
        for row in rows
        for pass_name in passes
        for array, ours in outcome(row, pass_name, OURS).get("errors", {}).items()
        if (theirs := outcome(row, pass_name, peer).get("errors", {}).get(array))
    )
    return max(ratios, default=None)
