"""A bar chart of one suite's throughput."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from results import OURS, PASSES, PEERS, Row, contenders, rate

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLORS = dict(zip((OURS, *PEERS), ("#d55e00", "#0072b2", "#56b4e9", "#b0b0b0"), strict=True))


def draw(rows: Sequence[Row], caption: str, path: Path) -> None:
    names = contenders(rows)
    groups = {group: list(run) for group, run in itertools.groupby(rows, lambda r: r["group"])}
    figure = Figure(figsize=(11, 5.4), layout="constrained")
    panels = figure.subplots(
        len(PASSES),
        len(groups),
        sharex="col",
        sharey=True,
        squeeze=False,
        width_ratios=[len(group) for group in groups.values()],
    )
    width = 0.84 / len(names)
    for pass_name, line in zip(PASSES, panels, strict=True):
        line[0].set_ylabel(f"{pass_name.capitalize()}\n{rows[0]['unit']}")
        for axes, group in zip(line, groups.values(), strict=True):
            places = np.arange(len(group))
            present = contenders(group)
            for index, name in enumerate(present):
                heights = [rate(row, pass_name, name) or 0 for row in group]
                shift = (index - (len(present) - 1) / 2) * width
                axes.bar(places + shift, heights, width, color=_COLORS[name])
            axes.set_xticks(places, [row["label"].replace(" ", "\n") for row in group])
            axes.set_axisbelow(True)
            axes.grid(axis="y", color="#e6e6e6")
            axes.spines[["top", "right", "left"]].set_visible(False)
            axes.tick_params(length=0, labelsize=8)
    for axes, group_name in zip(panels[0], groups, strict=True):
        axes.set_title(group_name.capitalize(), fontsize=11)
    handles = [Patch(color=_COLORS[name], label=name) for name in names]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(names), frameon=False)
    figure.supxlabel(caption, fontsize=8, color="#555555")
    # With no random ids and no date, the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "jaxkern"}):
        figure.savefig(path, metadata={"Date": None})
