"""Figures of what the pooling layers learned."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from rankpool.plotting import GUIDE, Learning, panels, short, trajectory_figure
from rankpool.studies.analysis import Analysis
from rankpool.studies.report.drawing import Drawn, add_legend, look, name_rows, seed_dots


def trajectories(analysis: Analysis) -> Drawn | None:
    tables = {}
    for arm, group in analysis.chosen.items():
        folders = [r.run.folder for r in group.finished if r.run.folder.rank_weights.exists()]
        runs = [folder.read_rank_weights().assign(run=str(folder)) for folder in folders]
        if any(map(len, runs)):
            switch = group.settings.get("finetune.start_epoch")
            final = [_final_values(record.result) for record in group.finished]
            tables[f"{arm}: "] = Learning(pd.concat(runs), switch, final)
    caption = (
        "What each layer learned, epoch by epoch. Rank 1 is a window's largest value. Thin lines "
        "are seeds, and thick ones their mean. The dotted line is average pooling. Where lines "
        "cannot show every value, as with weights per channel, the next panel does."
    )
    return Drawn(trajectory_figure(tables), caption) if tables else None


def _final_values(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    values = dict(result.get("pool_parameters", {}))
    for layer, weights in result.get("rank_weights", {}).items():
        values[layer] = values.get(layer, {}) | {"weights": weights}
    return values


def final_weights(analysis: Analysis) -> Drawn | None:
    layers: dict[str, dict[str, list[np.ndarray]]] = {}
    for arm, group in analysis.chosen.items():
        for record in group.finished:
            for layer, weights in record.result.get("rank_weights", {}).items():
                layers.setdefault(layer, {}).setdefault(arm, []).append(np.atleast_2d(weights))
    if not layers:
        return None
    figure, all_axes = panels(len(layers), 2.2, columns=2 if len(layers) == 4 else 3)
    for axes, (layer, by_arm) in zip(all_axes, layers.items(), strict=True):
        width = 0.8 / len(by_arm)
        for index, (arm, seeds) in enumerate(by_arm.items()):
            rows = np.concatenate(seeds)
            colour, ranks = look(analysis, arm)["color"], rows.shape[1]
            x = np.arange(1, ranks + 1) - 0.4 + width * (index + 0.5)
            axes.bar(x, rows.mean(0), width, color=colour, alpha=0.45)
            across = x + width * np.linspace(-0.4, 0.4, len(rows) + 2)[1:-1, None]
            dots: dict[str, Any] = {"markersize": 3.5}
            if len(rows) > len(seeds):  # so many that a PDF is better off with pixels
                dots = {"markersize": 2, "markeredgewidth": 0, "rasterized": True}
            axes.plot(across.ravel(), rows.ravel(), ".", color=colour, **dots)
            axes.axhline(1 / ranks, **GUIDE)
        axes.set(title=short(layer), xlabel="rank (1 = largest)", ylabel="weight")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    arms = list(dict.fromkeys(arm for by_arm in layers.values() for arm in by_arm))
    add_legend(figure, analysis, arms, marker="s", linestyle="")
    caption = (
        "Rank weights after the last epoch. Bars are means. Dots are seeds or, with weights per "
        "channel, each seed's channels. The dashed line is average pooling."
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
