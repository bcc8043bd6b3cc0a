"""Figures of what the pooling layers learned."""

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from rankpool.plotting import GUIDE, panels, short, trajectory_figure
from rankpool.studies.analysis import Analysis
from rankpool.studies.report.drawing import Drawn, add_legend, look, name_rows, seed_dots


def trajectories(analysis: Analysis) -> Drawn | None:
    tables = {}
    for arm, group in analysis.chosen.items():
        folders = [r.run.folder for r in group.finished if r.run.folder.rank_weights.exists()]
        runs = [folder.read_rank_weights().assign(run=str(folder)) for folder in folders]
        if any(map(len, runs)):
            tables[f"{arm}: "] = pd.concat(runs), group.settings.get("finetune.start_epoch")
    caption = (
        "What each layer learned, epoch by epoch. Rank 1 is a window's largest value. Thin lines "
        "are seeds, and thick ones their mean. The dotted line is average pooling."
    )
    return Drawn(trajectory_figure(tables), caption) if tables else None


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
