"""Plots, saves and compares the losses of runs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

# One step's loss mostly tells which batch was drawn, so curves are compared by their parts' means.
PARTS = 10


class Part(NamedTuple):
    """Mean losses over a run of steps. `plain` has one for each seed, starting with our own."""

    first_step: int
    last_step: int
    ours: float
    plain: Sequence[float]

    @property
    def gap(self) -> float:
        return abs(self.ours - self.plain[0])

    @property
    def spread(self) -> float:
        return float(np.ptp(self.plain))

    @property
    def is_within_spread(self) -> bool:
        return self.gap <= self.spread


def parts(ours: np.ndarray, plain: Sequence[np.ndarray]) -> list[Part]:
    return [
        Part(steps[0] + 1, steps[-1] + 1, ours[steps].mean(), [x[steps].mean() for x in plain])
        for steps in np.array_split(np.arange(len(ours)), min(PARTS, len(ours)))
    ]


def spread_table(compared: Sequence[Part], ours: str, plain: str) -> str:
    lines = [f"{'Steps':<11}{ours:>9}{plain:>11}{'Gap':>9}{'Spread':>9}"]
    for part in compared:
        steps = f"{part.first_step}-{part.last_step}"
        figures = f"{part.ours:9.4f}{part.plain[0]:11.4f}{part.gap:9.4f}{part.spread:9.4f}"
        lines.append(f"{steps:<11}{figures}{'' if part.is_within_spread else '  outside'}")
    return "\n".join(lines)


def save(curves: dict[str, np.ndarray], path: Path) -> None:
    path.write_text(json.dumps({name: losses.tolist() for name, losses in curves.items()}) + "\n")


def plot(curves: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        axes.plot(np.arange(len(losses)) + 1, losses, label=name, linewidth=1, alpha=0.8)
    axes.set(xlabel="Step", ylabel="Loss, in nats a byte", title="Training loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=150)
