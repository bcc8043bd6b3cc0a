"""The style of every figure, and the picture of what pooling layers learn."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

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
_LONGEST_LABEL = 36
# A global layer can have thousands of ranks. Charts show this many, evenly spread.
MOST_LINES = 16


def shown_ranks(count: int) -> range:
    """Rank 1 is the largest cell."""
    return range(1, count + 1, -(-count // MOST_LINES))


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


def epoch_axis(axes: Axes, switches: Sequence[int | None]) -> None:
    axes.set_xlabel("epochs trained")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    for switch in set(filter(None, switches)):
        axes.axvline(switch, **GUIDE)


def trajectory_figure(tables: Mapping[str, tuple[pd.DataFrame, int | None]]) -> Figure:
    """A panel for each layer's parameter, with a line for each rank.

    Args:
        tables: By the start of their titles, rows like those of `rank_weights.csv`, and the epoch
            that ends pretraining. Several runs in a table are told apart by a column `run`.
    """
    series = [
        (f"{title}{layer}", str(parameter), rows, switch)
        for title, (table, switch) in tables.items()
        for (layer, parameter), rows in table.groupby(["layer", "parameter"], sort=False)
    ]
    figure, all_axes = panels(len(series), 2.4, columns=2 if len(series) <= 4 else 3)
    for axes, (title, parameter, rows, switch) in zip(all_axes, series, strict=True):
        count = rows["rank"].max()
        for rank in shown_ranks(count):
            own = rows[rows["rank"] == rank]
            lines = own.pivot_table("value", "epoch", "run" if "run" in own else None).dropna()
            colour = colormaps["viridis"](0.88 * (rank - 1) / max(1, count - 1))
            axes.plot(lines.index + 1, lines.to_numpy(), color=colour, linewidth=0.6, alpha=0.4)
            axes.plot(lines.index + 1, lines.mean(axis=1), color=colour, lw=2, label=str(rank))
        axes.set(title=short(title), ylabel=short(parameter))
        epoch_axis(axes, [switch])
        if parameter == "weights":
            axes.axhline(1 / count, **GUIDE).set_linestyle(":")  # average pooling
        if count > 1:
            heading = "rank" if parameter == "weights" else "entry"
            place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1.05)}
            axes.legend(title=heading, fontsize=7, labelspacing=0.15, **place)
    return figure
