"""Markdown tables of results."""

from collections.abc import Callable, Iterable, Sequence

from harness import results
from harness.results import (
    COPY,
    FORWARD,
    OURS,
    PASSES,
    PEERS,
    TRAINING,
    Row,
    Run,
    contenders,
    outcome,
    title,
)

_NOT_RUN = "-"
_NO_COPY = "The copy was not timed."
_WRONG = "†"
_FOOTNOTE = f"{_WRONG} Timed although its values were wrong. A peer's time counts all the same."


def _markdown(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *body]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return f"{table}\n\n{_FOOTNOTE}" if _WRONG in table else table


def _mark(rows: Sequence[Row], passes: Sequence[str], contender: str) -> str:
    outcomes = (outcome(row, pass_name, contender) for row in rows for pass_name in passes)
    return _WRONG if any("failure" in each and "ms" in each for each in outcomes) else ""


def machine(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"{run['gpu']}; {versions}."


def speed_cell(row: Row, pass_name: str, contender: str) -> str:
    measured = outcome(row, pass_name, contender)
    if "ms" not in measured:
        return measured.get("failure", _NOT_RUN)
    if row["unit"] == "ms":
        value, decimals = measured["ms"], 3 if measured["ms"] < 10 else 2
    else:
        value = row["work"][pass_name] / measured["ms"] / 1e9
        decimals = 0 if row["unit"] == "TFLOP/s" else 2
    return f"{value:.{decimals}f}{_mark([row], [pass_name], contender)}"


def _memory_cell(row: Row, pass_name: str, contender: str) -> str:
    measured = outcome(row, pass_name, contender)
    if "failure" in measured or not measured:
        return measured.get("failure", _NOT_RUN)
    return f"{measured['temporary_bytes'] / 2**20:,.0f}"


def _pair(cell: Callable[[Row, str, str], str], row: Row, contender: str) -> str:
    return " / ".join(cell(row, pass_name, contender) for pass_name in row["outcomes"])


def _by_pass(rows: Sequence[Row], unit: str, cell: Callable[[Row, str, str], str]) -> str:
    names = contenders(rows)
    body = ([title(row), *(_pair(cell, row, name) for name in names)] for row in rows)
    return _markdown([unit, *names], body)


def speed(rows: Sequence[Row]) -> str:
    return _by_pass(rows, rows[0]["unit"], speed_cell)


def _speedup_cell(row: Row, pass_name: str, peer: str) -> str:
    ratios = results.speedup([row], [pass_name], peer)
    return f"{ratios.worst:.2f}x" if ratios else _NOT_RUN


def times(rows: Sequence[Row]) -> str:
    """One line for each shape and each of its peers, which may differ from shape to shape."""

    def against(row: Row, peer: str) -> list[str]:
        error = results.error_ratio([row], PASSES, peer)
        pairs = (_pair(cell, row, peer) for cell in (speed_cell, _speedup_cell))
        return [peer, *pairs, f"{error[0]:.2f}x" if error else _NOT_RUN]

    body = []
    for row in rows:
        if row["group"] != COPY:
            ours = [title(row), _pair(speed_cell, row, OURS)]
            others = [against(row, peer) for peer in contenders([row]) if peer != OURS]
            body += [ours + cells for cells in others or [[_NOT_RUN] * 4]]
    return _markdown(["ms", OURS, "Against", "Its time", "Speed", "Error, at most"], body)


def fastest(rows: Sequence[Row]) -> str:
    """Each shape and pass against whichever of its peers and baselines took the least time."""
    body, ratios = [], []
    for row in rows:
        for pass_name in row["outcomes"] if row["group"] != COPY else ():
            name = title(row) if len(row["outcomes"]) == 1 else f"{title(row)}, {pass_name}"
            cells = [_NOT_RUN] * 3
            if rival := results.fastest_rival(row, pass_name):
                theirs = speed_cell(row, pass_name, rival)
                cells = [rival, theirs, _speedup_cell(row, pass_name, rival)]
                if ratio := results.speedup([row], [pass_name], rival):
                    ratios.append((ratio.worst, name))
            body.append([name, speed_cell(row, pass_name, OURS), *cells])
    if len(ratios) > 1 and (mean := results.summarize(ratios)):
        body.append([f"Geometric mean of {mean.count}", "", "", "", f"{mean.geometric_mean:.2f}x"])
    return _markdown([rows[0]["unit"], OURS, "Fastest other", "Its figure", "Speed"], body)


def bandwidth(rows: Sequence[Row]) -> str:
    """Each contender's share of a copy's bandwidth, on the shapes whose bytes are counted."""
    if not (copy := results.copy_rate(rows)):
        return _NO_COPY

    def share(row: Row, pass_name: str, contender: str) -> str:
        rate = results.rate(row, pass_name, contender)
        return f"{rate / copy:.0%}" if rate else _NOT_RUN

    counted = [row for row in rows if row["work"] and row["group"] != COPY]
    return _by_pass(counted, f"Share of a copy's {copy:.2f} TB/s", share)


def memory(rows: Sequence[Row]) -> str:
    return _by_pass(rows, "MiB of temporaries", _memory_cell)


def accuracy(rows: Sequence[Row]) -> str:
    names = contenders(rows)

    def line(row: Row) -> list[str]:
        outcomes = [outcome(row, TRAINING, name) or outcome(row, FORWARD, name) for name in names]
        arrays = next((each["errors"] for each in outcomes if "errors" in each), {})
        cells = (
            " / ".join(f"{error:.2e}".replace("e-0", "e-") for error in each["errors"].values())
            if "errors" in each
            else each.get("failure", _NOT_RUN)
            for each in outcomes
        )
        return [title(row), " / ".join(arrays), *cells]

    return _markdown(["Relative error", "Arrays", *names], map(line, rows))


def steps(rows: Sequence[Row]) -> str:
    """Whole training steps. Every ratio is to one program: the fastest peer of the first row."""
    peer = results.fastest_rival(rows[0], TRAINING)
    base = outcome(rows[0], TRAINING, peer) if peer else {}

    def line(row: Row, name: str) -> list[str]:
        measured, ms = outcome(row, TRAINING, name), results.milliseconds(row, TRAINING, name)
        size, seconds = measured.get("temporary_bytes"), measured.get("compile_seconds")
        errors = dict(measured.get("errors", {}))
        loss_error = errors.pop("loss", None)
        return [
            title(row),
            name,
            speed_cell(row, TRAINING, name),
            f"{base['ms'] / ms:.2f}x" if base and ms else _NOT_RUN,
            f"{size / 2**30:.1f}" if size else _NOT_RUN,
            f"{size / base['temporary_bytes']:.2f}x" if base and size else _NOT_RUN,
            f"{seconds:.1f}" if seconds else _NOT_RUN,
            _NOT_RUN if loss_error is None else f"{loss_error:.1e}",
            f"{max(errors.values()):.1e}" if errors else _NOT_RUN,
        ]

    header = ["Step", "With", "ms", "Speed", "GiB of temporaries", "Memory", "Seconds to compile"]
    body = (line(row, name) for row in rows for name in contenders([row]))
    return _markdown([*header, "Loss's error", "Gradients' error, at most"], body)


def _comparisons(first_column: str, parts: dict[str, tuple[Sequence[Row], Sequence[str]]]) -> str:
    """One line for each peer and each part, which is some rows and some passes."""
    body = []
    for peer in PEERS:
        for name, (rows, passes) in parts.items():
            if ratios := results.speedup(rows, passes, peer):
                error = results.error_ratio(rows, passes, peer)
                body.append(
                    [
                        peer + _mark(rows, passes, peer),
                        name,
                        f"{ratios.count} of {len(rows) * len(passes)}",
                        f"{ratios.geometric_mean:.2f}x",
                        f"{ratios.worst:.2f}x ({ratios.worst_shape})",
                        f"{error[0]:.2f}x ({error[1]})" if error else _NOT_RUN,
                    ]
                )
    header = ["Against", first_column, "Timed", "Speed, geometric mean", "Worst", "Error, at most"]
    return _markdown(header, body)


def summary(rows: Sequence[Row]) -> str:
    return _comparisons("Pass", {pass_name: (rows, [pass_name]) for pass_name in PASSES})


def families(rows: Sequence[Row]) -> str:
    parts = {name: (family, PASSES) for name, family in results.split(rows, "family").items()}
    return _comparisons("Family, both passes", parts)


def widths(rows: Sequence[Row]) -> str:
    swept = [row for row in rows if row["group"] != COPY]
    groups = list(results.split(swept, "group"))
    cells = {
        (results.swept_width(row), row["group"]): _pair(speed_cell, row, OURS) for row in swept
    }
    body = (
        [f"{width:,}", *(cells.get((width, group), _NOT_RUN) for group in groups)]
        for width in sorted({width for width, _ in cells})
    )
    return _markdown([f"{rows[0]['unit']}, by width", *groups], body)


def ceiling(rows: Sequence[Row]) -> str:
    """Our bandwidth as a share of a copy's."""
    if not (copy := results.copy_rate(rows)):
        return _NO_COPY
    body = []
    for name, group in results.split(rows, "group").items():
        for pass_name in PASSES:
            rates = ((results.rate(row, pass_name, OURS), row["label"]) for row in group)
            if shares := results.summarize((rate / copy, width) for rate, width in rates if rate):
                timed, mean = f"{shares.count} of {len(group)}", f"{shares.geometric_mean:.0%}"
                worst = f"{shares.worst:.0%} ({shares.worst_shape})"
                body.append([name, pass_name, timed, mean, worst])
    share = f"Share of a copy's {copy:.2f} {rows[0]['unit']}"
    return _markdown([share, "Pass", "Timed", "Geometric mean", "Worst width"], body)


_OVER_SHAPES = (summary, families, ceiling)
_BY_SHAPE = (speed, times, fastest, bandwidth, widths, accuracy, memory, steps)
BY_NAME = {table.__name__: table for table in (*_OVER_SHAPES, *_BY_SHAPE)}
