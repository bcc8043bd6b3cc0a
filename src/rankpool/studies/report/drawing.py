"""What the figures share: their style, each arm's look, and grids of panels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from rankpool.studies.analysis import Analysis

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names are text, even with a $ in them
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "figure.constrained_layout.wspace": 0.06,
    "figure.constrained_layout.hspace": 0.06,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "lines.linewidth": 1.4,
}
WIDTH = 7.5
GUIDE: dict[str, Any] = {"color": "0.45", "linewidth": 0.8, "linestyle": "--", "zorder": 0}
# Okabe and Ito's colours, which stay apart for colour-blind readers. The baseline is grey.
_COLOURS = ("#555555", "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "osD^vP"
_LINES = ("-", "--", ":", "-.")
_LONGEST_LABEL = 36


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


def short(label: str) -> str:
    label = " ".join(label.split())
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[:half]}…{label[-half:]}"


def panels(count: int, height: float, columns: int = 3, **shared: Any) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    width = WIDTH if columns > 1 else 0.6 * WIDTH
    figure = Figure(figsize=(width, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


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


def epoch_axis(axes: Axes, switches: Sequence[int | None]) -> None:
    axes.set_xlabel("epochs trained")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    for switch in set(filter(None, switches)):
        axes.axvline(switch, **GUIDE)


def seed_dots(axes: Axes, row: int, values: Any, colour: str) -> None:
    axes.plot(values, np.full(len(values), row + 0.22), ".", color=colour, alpha=0.45)


def name_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Label rows 0, 1, ... from the top."""
    axes.set_yticks(range(len(labels)), [short(label) for label in labels])
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
