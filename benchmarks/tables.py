"""Markdown tables of results."""

from collections.abc import Callable, Iterable, Sequence

from results import OURS, PASSES, TRAINING, Outcome, Row, Run, contenders, rate, speedup, title

_NOT_RUN = "-"


def _markdown(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *body]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _outcome(row: Row, pass_name: str, contender: str) -> Outcome:
    return row["outcomes"][pass_name].get(contender, {})


def machine(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"{run['gpu']}; {versions}."


def speed_cell(row: Row, pass_name: str, contender: str) -> str:
    value = rate(row, pass_name, contender)
    if value is None:
        return _outcome(row, pass_name, contender).get("failure", _NOT_RUN)
    return f"{value:.0f}" if value >= 10 else f"{value:.2f}"


def _error_cell(row: Row, contender: str, array: str) -> str:
    outcome = _outcome(row, TRAINING, contender)
    if "errors" not in outcome:
        return outcome.get("failure", _NOT_RUN)
    return f"{outcome['errors'][array] * 1e3:#.3g}"


def _memory_cell(row: Row, pass_name: str, contender: str) -> str:
    outcome = _outcome(row, pass_name, contender)
    if "temporary_bytes" not in outcome:
        return outcome.get("failure", _NOT_RUN)
    return f"{outcome['temporary_bytes'] / 2**20:,.0f}"


def _by_pass(rows: Sequence[Row], unit: str, cell: Callable[[Row, str, str], str]) -> str:
    names = contenders(rows)
    body = (
        [title(row), *(" / ".join(cell(row, p, name) for p in PASSES) for name in names)]
        for row in rows
    )
    return _markdown([unit, *names], body)


def speed(rows: Sequence[Row]) -> str:
    return _by_pass(rows, rows[0]["unit"], speed_cell)


def memory(rows: Sequence[Row]) -> str:
    return _by_pass(rows, "MiB of temporaries", _memory_cell)


def accuracy(rows: Sequence[Row]) -> str:
    names = contenders(rows)
    outcomes = (outcome for row in rows for outcome in row["outcomes"][TRAINING].values())
    arrays = dict.fromkeys(array for outcome in outcomes for array in outcome.get("errors", {}))
    body = (
        [title(row), *(" / ".join(_error_cell(row, name, a) for a in arrays) for name in names)]
        for row in rows
    )
    return _markdown([f"Error in thousandths: {' / '.join(arrays)}", *names], body)


def _error_ratio(rows: Sequence[Row], pass_name: str, peer: str) -> float:
    """The largest ratio of our error to a peer's, over shapes and arrays."""
    return max(
        ours / theirs
        for row in rows
        for array, ours in _outcome(row, pass_name, OURS).get("errors", {}).items()
        if (theirs := _outcome(row, pass_name, peer).get("errors", {}).get(array))
    )


def summary(rows: Sequence[Row]) -> str:
    body = [
        [
            peer,
            pass_name,
            f"{result.shapes} of {len(rows)}",
            f"{result.geometric_mean:.2f}x",
            f"{result.worst:.2f}x ({result.worst_shape})",
            f"{_error_ratio(rows, pass_name, peer):.2f}x",
        ]
        for peer in contenders(rows)
        for pass_name in PASSES
        if peer != OURS and (result := speedup(rows, pass_name, peer))
    ]
    header = ["Against", "Pass", "Shapes", "Speed, geometric mean", "Worst shape", "Error, at most"]
    return _markdown(header, body)


def overview(rows: Sequence[Row]) -> str:
    """The one table that says most about `rows`."""
    timed = any(rate(row, p, name) for row in rows for p in PASSES for name in contenders(rows))
    return summary(rows) if timed else memory(rows)


BY_NAME = {table.__name__: table for table in (summary, speed, accuracy, memory)}
