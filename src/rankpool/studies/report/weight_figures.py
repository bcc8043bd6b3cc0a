"""Figures of what the pooling layers learned."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator

from rankpool.studies.analysis import Analysis, Group
from rankpool.studies.report.drawing import (
    GUIDE,
    Drawn,
    add_legend,
    epoch_axis,
    look,
    name_rows,
    panels,
    seed_dots,
    short,
)

MOST_RANKS = 9


def trajectories(analysis: Analysis) -> Drawn | None:
    series = [
        (arm, layer, parameter, table)
        for arm, group in analysis.chosen.items()
        for (layer, parameter), table in _histories(group).items()
    ]
    if not series:
        return None
    figure, all_axes = panels(len(series), 2.2, columns=2 if len(series) <= 4 else 3)
    for axes, (arm, layer, parameter, table) in zip(all_axes, series, strict=True):
        count = table["rank"].max()
        for rank in range(1, count + 1, -(-count // MOST_RANKS)):
            lines = table[table["rank"] == rank].pivot_table("value", "epoch", "run").dropna()
            colour = colormaps["viridis"](0.88 * (rank - 1) / max(1, count - 1))
            axes.plot(lines.index + 1, lines.to_numpy(), color=colour, linewidth=0.6, alpha=0.4)
            axes.plot(lines.index + 1, lines.mean(axis=1), color=colour, lw=2, label=str(rank))
        axes.set(title=short(f"{arm}: {layer}"), ylabel=short(parameter))
        epoch_axis(axes, [analysis.chosen[arm].settings.get("finetune.start_epoch")])
        if count > 1:
            title = "rank" if parameter == "weights" else "entry"
            axes.legend(title=title, fontsize=7, loc="upper left", bbox_to_anchor=(1, 1.05))
    caption = (
        "What each layer learned, epoch by epoch. Rank 1 is a window's largest value. Thin lines "
        "are seeds, and thick ones their mean."
    )
    return Drawn(figure, caption)


def _histories(group: Group) -> dict[tuple[str, str], pd.DataFrame]:
    paths = [record.run.folder.path / "rank_weights.csv" for record in group.finished]
    tables = [
        pd.read_csv(path, dtype={"layer": str, "parameter": str}).assign(run=index)
        for index, path in enumerate(paths)
        if path.exists()
    ]
    if not tables:
        return {}
    return dict(list(pd.concat(tables).groupby(["layer", "parameter"], sort=False)))


def final_weights(analysis: Analysis) -> Drawn | None:
    layers: dict[str, dict[str, list[np.ndarray]]] = {}
    for arm, group in analysis.chosen.items():
        for record in group.finished:
            for layer, weights in record.result.get("rank_weights", {}).items():
                over_channels = np.atleast_2d(weights).mean(0)
                layers.setdefault(layer, {}).setdefault(arm, []).append(over_channels)
    if not layers:
        return None
    figure, all_axes = panels(len(layers), 2.2, columns=2 if len(layers) == 4 else 3)
    for axes, (layer, by_arm) in zip(all_axes, layers.items(), strict=True):
        width = 0.8 / len(by_arm)
        for index, (arm, seeds) in enumerate(by_arm.items()):
            colour, ranks = look(analysis, arm)["color"], len(seeds[0])
            x = np.arange(1, ranks + 1) - 0.4 + width * (index + 0.5)
            axes.bar(x, np.mean(seeds, axis=0), width, color=colour, alpha=0.45)
            axes.plot(x, np.transpose(seeds), ".", color=colour, markersize=3.5)
            axes.axhline(1 / ranks, **GUIDE)
        axes.set(title=short(layer), xlabel="rank (1 = largest)", ylabel="weight")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    arms = list(dict.fromkeys(arm for by_arm in layers.values() for arm in by_arm))
    add_legend(figure, analysis, arms, marker="s", linestyle="")
    caption = (
        "Rank weights after the last epoch. Bars are means and dots are seeds; the dashed line is "
        "average pooling."
    )
    return Drawn(figure, caption)


def positions(analysis: Analysis) -> Drawn | None:
    rows = [
        (arm, layer, values)
        for arm, group in analysis.chosen.items()
        for layer, values in group.positions().items()
    ]
    if not rows:
        return None
    figure, (axes,) = panels(1, 0.8 + 0.3 * len(rows))
    figure.set_figwidth(6)
    for row, (arm, _, values) in enumerate(rows):
        style = look(analysis, arm, linestyle="")
        seed_dots(axes, row, values, style["color"])
        axes.plot(np.mean(values), row, **style)
    end = 2 if max(max(values) for _, _, values in rows) > 1.25 else 1.25
    ticks = {0: "0\nmax", 0.5: "0.5", 1: "1\naverage", 1.5: "1.5", 2: "2\nmin"}
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set_xlim(-0.05, end + 0.05)
    for place in (0, 1):
        axes.axvline(place, **GUIDE)
    name_rows(axes, [f"{arm}: {layer}" for arm, layer, _ in rows])
    return Drawn(figure, "Each layer's place from max to average pooling: seeds and their mean.")
