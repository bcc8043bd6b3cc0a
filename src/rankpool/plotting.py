"""The style of every figure, and the picture of what pooling layers learn."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rankpool.files import replacing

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
_AVERAGE: dict[str, Any] = GUIDE | {"linestyle": ":"}  # the weights of average pooling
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


def save(figure: Figure, path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:] or "png", dpi=150)


def positions(weights: Any) -> np.ndarray:
    """The mean rank that each row of weights selects, scaled so that max is 0 and average is 1."""
    rows = np.atleast_2d(weights)
    return rows @ np.linspace(0, 2, rows.shape[-1]) / rows.sum(-1)


def outgrows_lines(values: np.ndarray) -> bool:
    """Whether a chart of trajectories shows only the mean of these values, or only some."""
    return values.size > (min(values.shape[-1], MOST_LINES) if values.ndim else 1)


def draw_values(axes: Axes, parameter: str, runs: Sequence[np.ndarray], sort: bool = True) -> None:
    """Every entry of a parameter: dots for a list, and for a table a column for each channel.

    Args:
        runs: The values of one run, or of several to put side by side.
        sort: Order each run's rank weights from the channel nearest to max pooling.
    """
    is_ranked, shape = parameter == "weights", runs[0].squeeze().shape
    entry = "rank (1 = largest)" if is_ranked else "entry"
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if len(shape) < 2:
        values = np.reshape(runs, (len(runs), -1)).T
        size = 3 if len(values) > MOST_LINES else 6
        axes.plot(np.arange(len(values)) + 1, values, "o", color="#0072B2", markersize=size)
        axes.set(xlabel=entry, ylabel=short(parameter), xlim=(0.5, len(values) + 0.5))
        if is_ranked:
            axes.axhline(1 / len(values), **_AVERAGE)
            axes.update_datalim([(1, 0)])
        return
    tables, label = [run.reshape(shape[0], -1) for run in runs], _row_name(parameter)
    if is_ranked and sort:
        tables = [table[positions(table).argsort(kind="stable")] for table in tables]
        label = "channels, from max to min pooling"
    values = np.concatenate(tables).T
    least = 2 / len(values) if is_ranked else 1e-12  # average pooling gets no extreme colour
    top, is_signed = (
        np.abs(values).max(initial=least, where=np.isfinite(values)),
        (values < 0).any(),
    )
    image = axes.imshow(
        values,
        "RdBu" if is_signed else "Blues",
        vmin=-top if is_signed else 0,
        vmax=top,
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, values.shape[1] - 0.5, len(values) + 0.5, 0.5),
    )
    axes.figure.colorbar(image, axes.inset_axes((1.03, 0, 0.04, 1)), label=short(parameter))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set(xlabel=label, ylabel=entry)
    if len(runs) > 1:
        axes.set(xticks=[], xlabel=f"{label},\nin each of {len(runs)} seeds")
        for run in range(1, len(runs)):
            axes.axvline(run * shape[0] - 0.5, color="black", linewidth=0.8)


class Learning(NamedTuple):
    """What some runs of one network have learned.

    Attributes:
        table: Rows like those of `rank_weights.csv`. A column `run` tells several runs apart.
        switch: The epoch that ends pretraining.
        final: Of each run, the whole values after its last epoch, by layer and then parameter.
    """

    table: pd.DataFrame
    switch: int | None
    final: Sequence[Mapping[str, Mapping[str, Any]]]


def trajectory_figure(groups: Mapping[str, Learning]) -> Figure:
    """A panel of lines for each layer's parameter, and one of its final values if they hide any.

    Args:
        groups: By the start of their titles.
    """
    series = []
    for start, (table, switch, final) in groups.items():
        for (layer, parameter), rows in table.groupby(["layer", "parameter"], sort=False):
            found = (run.get(layer, {}).get(parameter, 0) for run in final)
            whole = list(filter(outgrows_lines, map(np.asarray, found)))
            series.append((short(f"{start}{layer}"), str(parameter), rows, switch, whole))
    pairs = sum(bool(whole) for *_, whole in series)
    figure, all_axes = panels(len(series) + pairs, 2.4, 2 if pairs or len(series) <= 4 else 3)
    free = iter(all_axes)
    # The pairs come first, so that each has a row.
    for title, parameter, rows, switch, whole in sorted(series, key=lambda item: not item[-1]):
        _draw_lines(axes := next(free), parameter, rows, switch)
        mean = f", mean of {_row_name(parameter)}s" if whole and whole[0].ndim > 1 else ""
        axes.set(title=title, ylabel=short(parameter) + mean)
        if whole:
            draw_values(axes := next(free), parameter, whole)
            axes.set_title(f"{title}, at the end")
    return figure


def _row_name(parameter: str) -> str:
    return "channel" if parameter == "weights" else "row"


def _draw_lines(axes: Axes, parameter: str, rows: pd.DataFrame, switch: int | None) -> None:
    count = rows["rank"].max()
    for rank in shown_ranks(count):
        own = rows[rows["rank"] == rank]
        lines = own.pivot_table("value", "epoch", "run" if "run" in own else None).dropna()
        colour = colormaps["viridis"](0.88 * (rank - 1) / max(1, count - 1))
        axes.plot(lines.index + 1, lines.to_numpy(), color=colour, linewidth=0.6, alpha=0.4)
        axes.plot(lines.index + 1, lines.mean(axis=1), color=colour, lw=2, label=str(rank))
    epoch_axis(axes, [switch])
    if parameter == "weights":
        axes.axhline(1 / count, **_AVERAGE)
    if count > 1:
        heading = "rank" if parameter == "weights" else "entry"
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1.05)}
        axes.legend(title=heading, fontsize=7, labelspacing=0.15, **place)
