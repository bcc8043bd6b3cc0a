"""What a report's figures share: each arm's look, and rows of intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from rankpool.plotting import GUIDE, short
from rankpool.studies.analysis import Analysis
from rankpool.studies.statistics import Comparison

# Okabe and Ito's colours, which stay apart for colour-blind readers. The baseline is grey.
_COLOURS = ("#555555", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "osD^vP"
_LINES = ("-", "--", ":", "-.")


@dataclass
class Drawn:
    figure: Figure
    caption: str


def look(analysis: Analysis, arm: str, **changes: Any) -> dict[str, Any]:
    """Keywords for `plot` that are the same for an arm in every figure."""
    index = list(analysis.chosen).index(arm)
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "marker": _MARKERS[index % len(_MARKERS)],
        "linestyle": _LINES[index // len(_COLOURS) % len(_LINES)],
        **changes,
    }


def add_legend(figure: Figure, analysis: Analysis, arms: Sequence[str], **changes: Any) -> None:
    handles = [Line2D([], [], **look(analysis, arm, **changes)) for arm in arms]
    # Matplotlib hides a label that starts with an underscore.
    labels = [f" {short(arm)}" for arm in arms]
    columns = max(2, min(6, 84 // (max(map(len, labels)) + 6)))
    figure.set_figheight(figure.get_figheight() + 0.2 * -(-len(arms) // columns))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def band(axes: Axes, x: Any, values: np.ndarray, **style: Any) -> None:
    """The mean over the first axis, which is the seeds, in a band of one standard deviation."""
    mean = values.mean(0)
    style["marker"] = "." if len(mean) == 1 else None
    axes.plot(x, mean, **style)
    if len(values) > 1:
        sd = values.std(0, ddof=1)
        axes.fill_between(x, mean - sd, mean + sd, color=style["color"], alpha=0.16, linewidth=0)


def seed_dots(axes: Axes, row: int, values: Any, colour: str) -> None:
    axes.plot(values, np.full(len(values), row + 0.22), ".", color=colour, alpha=0.45)


def name_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Label rows 0, 1, ... from the top."""
    axes.set_yticks(range(len(labels)), [short(label) for label in labels])
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def forest(
    axes: Axes, rows: Sequence[tuple[str, Comparison, dict[str, Any]]], scale: float
) -> None:
    """For each label, the seeds' differences, and their mean with its interval in this style."""
    axes.axvline(0, **GUIDE)
    for row, (_, test, style) in enumerate(rows):
        seed_dots(axes, row, scale * np.array(test.differences), style["color"])
        margin = scale * (test.high - test.diff)
        axes.errorbar(scale * test.diff, row, xerr=margin, capsize=2.5, **style)
    axes.locator_params("x", nbins=5, steps=[1, 2, 5, 10])
    name_rows(axes, [label for label, _, _ in rows])
