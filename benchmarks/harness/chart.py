"""Charts of one suite's throughput."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from harness import results
from harness.results import COPY, FORWARD, OURS, PASSES, PEERS, TRAINING, Row, contenders, rate

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_PALETTE = ("#d55e00", "#0072b2", "#56b4e9", "#b0b0b0", "#009e73", "#cc79a7", "#e69f00", "#000000")
_COLORS = dict(zip((OURS, *PEERS), _PALETTE, strict=True))
_PASS_COLORS = {FORWARD: "#d55e00", TRAINING: "#0072b2"}
_WRONG = {"hatch": "////", "edgecolor": "white", "linewidth": 0}
_LEGEND = {"loc": "outside upper center", "ncols": 5, "frameon": False}


def _style(axes: Axes) -> None:
    axes.set_axisbelow(True)
    axes.grid(axis="y", color="#e6e6e6")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(length=0, labelsize=8)


def bars(rows: Sequence[Row]) -> Figure:
    names, groups = contenders(rows), results.split(rows, "group")
    figure = Figure(figsize=(11, 5.4), layout="constrained")
    panels = figure.subplots(
        len(PASSES),
        len(groups),
        sharex="col",
        sharey=True,
        squeeze=False,
        width_ratios=[len(group) for group in groups.values()],
    )
    legend = {name: Patch(color=_COLORS[name]) for name in names}
    width = 0.84 / len(names)
    for pass_name, line in zip(PASSES, panels, strict=True):
        line[0].set_ylabel(f"{pass_name.capitalize()}\n{rows[0]['unit']}")
        for axes, group in zip(line, groups.values(), strict=True):
            places = np.arange(len(group))
            present = contenders(group)
            for index, name in enumerate(present):
                heights = [rate(row, pass_name, name) or 0 for row in group]
                shift = (index - (len(present) - 1) / 2) * width
                drawn = axes.bar(places + shift, heights, width, color=_COLORS[name])
                for bar, row in zip(drawn, group, strict=True):
                    if bar.get_height() and "failure" in results.outcome(row, pass_name, name):
                        bar.set(**_WRONG)
                        legend["wrong values"] = Patch(facecolor="#555555", **_WRONG)
            axes.set_xticks(places, [row["label"].replace(" ", "\n") for row in group])
            _style(axes)
    for axes, group_name in zip(panels[0], groups, strict=True):
        axes.set_title(group_name.capitalize(), fontsize=11)
    figure.legend(legend.values(), legend.keys(), **_LEGEND)
    return figure


def curves(rows: Sequence[Row]) -> Figure:
    groups = results.split([row for row in rows if row["group"] != COPY], "group")
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    (panels,) = figure.subplots(1, len(groups), sharey=True, squeeze=False)
    for axes, (name, group) in zip(panels, groups.items(), strict=True):
        widths = np.array([results.swept_width(row) for row in group])
        odd = widths % 2 == 1
        for pass_name, color in _PASS_COLORS.items():
            rates = np.array([rate(row, pass_name, OURS) or np.nan for row in group])
            axes.plot(widths, rates, "o-", color=color, markersize=4, label=pass_name)
            axes.plot(widths[odd], rates[odd], "o", color=color, markersize=4, mfc="white")
        axes.plot([], [], "o", color="#555555", markersize=4, mfc="white", label="odd width")
        if copy := results.copy_rate(rows):
            axes.axhline(copy, color="#555555", linestyle="--", linewidth=1, label="a copy")
        axes.set_xscale("log", base=2)
        ticks = [2**power for power in range(6, 19, 3)]
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.set_xlabel("Row width")
        axes.set_title(name, fontsize=11)
        _style(axes)
    panels[0].set(ylabel=rows[0]["unit"], ylim=(0, 1.05 * panels[0].get_ylim()[1]))
    figure.legend(*panels[0].get_legend_handles_labels(), **_LEGEND)
    return figure


def save(figure: Figure, caption: str, path: Path) -> None:
    figure.supxlabel(caption, fontsize=8, color="#555555")
    # With no random ids and no date, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "jaxkern"}):
        figure.savefig(path, metadata={"Date": None})
