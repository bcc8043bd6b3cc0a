"""The picture of what each pooling layer learned."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rankpool.callbacks.trajectories import History, shown_ranks
from rankpool.files import replacing

MOST_COLUMNS = 4


def plot_trajectories(history: History, start_epoch: int | None, folder: Path) -> None:
    """Write `rank_weights.png`, with a panel for each layer's parameter, if there is any."""
    panels = [(layer, *item) for layer, own in history.items() for item in own.items()]
    if not panels:
        return
    columns = min(len(panels), MOST_COLUMNS)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(4.6 * columns, 3.2 * rows), layout="constrained")
    for index, (layer, parameter, series) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index)
        axes.set_title(layer, parse_math=False)
        _draw(axes, parameter, np.array(series), start_epoch)
    with replacing(folder / "rank_weights.png") as file:
        figure.savefig(file, dpi=120)


def _draw(axes: Axes, parameter: str, series: np.ndarray, start_epoch: int | None) -> None:
    count = series.shape[1]
    for rank in shown_ranks(count):
        colour = colormaps["viridis"](0.9 * rank / max(1, count - 1))
        axes.plot(series[:, rank], color=colour, label=str(rank + 1))
    if parameter == "weights":
        axes.axhline(1 / count, color="grey", linestyle=":", linewidth=1, label="average")
    if start_epoch:
        axes.axvspan(0, start_epoch, color="0.92", zorder=0, label="pretraining")
    axes.set(xlabel="epochs trained", xlim=(0, len(series) - 1))
    axes.set_ylabel(parameter, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    if count > 1:
        title = "rank\n(1 = largest)" if parameter == "weights" else "entry"
        axes.legend(
            title=title,
            title_fontsize="small",
            fontsize="x-small",
            frameon=False,
            loc="upper left",
            bbox_to_anchor=(1, 1.05),
        )
