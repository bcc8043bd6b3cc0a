"""Figures of the arms' scores. Each function returns None if the study has nothing for it."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from rankpool.config.settings import value_text
from rankpool.plotting import epoch_axis, panels, short
from rankpool.run_folder import SHIFTS
from rankpool.studies.analysis import Analysis, direction
from rankpool.studies.records import Group
from rankpool.studies.report.drawing import Drawn, add_legend, band, forest, look
from rankpool.studies.report.numbers import heading, unit_of, words
from rankpool.studies.report.prose import is_number
from rankpool.studies.statistics import Comparison, mean_and_sd

_INTERVALS = "Dots are seeds; the marker is their mean, with its 95% t interval."


def differences(analysis: Analysis) -> Drawn | None:
    measures = [
        (
            f"test {words(name)}, points (higher is better)"
            if direction(name) > 0
            else "test loss (lower is better)",
            analysis.against_baseline(f"test_{name}"),
            unit_of(name).scale,
        )
        for name in analysis.measures
    ]
    return _forest(analysis, measures, f"Each arm minus {analysis.baseline}, on the same seed.")


def gains(analysis: Analysis) -> Drawn | None:
    measures = [
        ("test accuracy gain, points", analysis.against_pretrained("test_accuracy"), 100),
        ("test loss change", analysis.against_pretrained("test_loss"), 1),
    ]
    return _forest(analysis, measures, "Each arm minus its own pretrained network.")


def shifts(analysis: Analysis) -> Drawn | None:
    measures = [
        (f"{name}, {n} px shift, points", analysis.against_baseline(f"shift{n}_{name}"), 100)
        for n in SHIFTS
        for name in ("accuracy", "consistency")
    ]
    return _forest(analysis, measures, f"Each arm minus {analysis.baseline}, on shifted images.")


def _forest(
    analysis: Analysis,
    measures: Sequence[tuple[str, Mapping[str, Comparison], float]],
    caption: str,
) -> Drawn | None:
    arms = [arm for arm, test in measures[0][1].items() if test.differences]
    if not arms:
        return None
    figure, all_axes = panels(len(measures), 0.8 + 0.36 * len(arms), columns=2, sharey=True)
    for axes, (label, tests, scale) in zip(all_axes, measures, strict=True):
        styles = {arm: look(analysis, arm, linestyle="") for arm in arms}
        forest(axes, [(arm, tests.get(arm, Comparison(())), styles[arm]) for arm in arms], scale)
        axes.set_xlabel(label)
    return Drawn(figure, f"{caption} {_INTERVALS}")


def curves(analysis: Analysis) -> Drawn | None:
    metrics = {arm: own for arm, group in analysis.chosen.items() if (own := _metrics(group))}
    if not metrics:
        return None
    accuracy = next(name for name in analysis.measures if name != "loss")
    logged = f"val/{accuracy.replace('accuracy', 'acc')}"
    baseline = metrics.get(analysis.baseline, {}).get(logged)
    labels = {
        logged: f"validation {heading(accuracy)}",
        # Late in training the curves lie on top of each other, and only this tells them apart.
        "lead": short(f"minus {analysis.baseline}, points"),
        "val/loss": "validation loss",
        "train/loss": "training loss",
    }
    switches = [analysis.chosen[arm].settings.get("finetune.start_epoch") for arm in metrics]
    figure, all_axes = panels(4, 2.4, columns=2, sharex=True)
    for axes, (name, label) in zip(all_axes, labels.items(), strict=True):
        for arm, own in metrics.items():
            table = own.get(logged if name == "lead" else name)
            if name == "lead" and table is not None:
                table = None if baseline is None else table - baseline
            if table is None:
                continue
            # Only the epochs that every seed reached and scored, or the mean would jump.
            table = table.dropna(axis=1, how="all").dropna() * (1 if "loss" in name else 100)
            if not table.empty:
                band(axes, table.index + 1, table.to_numpy().T, **look(analysis, arm))
        axes.set_ylabel(label)
        axes.tick_params(labelbottom=True)
        epoch_axis(axes, switches)
    add_legend(figure, analysis, list(metrics), marker=None)
    caption = (
        "Learning curves: the mean over seeds, in a band of one standard deviation. Top right: "
        f"validation {words(accuracy)} minus that of {analysis.baseline} on the same seed."
    )
    return Drawn(figure, caption + " The dashed line is the end of pretraining." * any(switches))


def _metrics(group: Group) -> dict[str, pd.DataFrame]:
    """Each column of the runs' `metrics.csv`, with a row for each epoch and a column per seed."""
    folders = {r.run.seed: r.run.folder for r in group.finished if r.run.folder.metrics.exists()}
    tables = {seed: folder.read_metrics().set_index("epoch") for seed, folder in folders.items()}
    if not tables:
        return {}
    joined = pd.concat(tables, axis=1).swaplevel(axis=1)
    return {name: joined[name] for name in joined.columns.unique(0)}


def grid(analysis: Analysis, key: str) -> Drawn | None:
    """The score against one setting of the grid. For the learning rate, the paper's figure 6."""
    by_arm = {
        arm: varied
        for arm, groups in analysis.groups.items()
        if (varied := [group for group in groups if key in group.cell.grid])
    }
    values = {value_text(g.cell.grid[key]): g.cell.grid[key] for gs in by_arm.values() for g in gs}
    if len(values) < 2:
        return None
    measure = analysis.measure
    numeric = all(map(is_number, values.values()))
    places = values if numeric else {text: index for index, text in enumerate(values)}
    splits = {"val": "validation"} | ({} if analysis.is_search else {"test": "test"})
    figure, all_axes = panels(len(splits), 3.0, sharey=True)
    for axes, (split, label) in zip(all_axes, splits.items(), strict=True):
        for arm, groups in by_arm.items():
            _draw_grid_arm(axes, analysis, arm, groups, key, places, f"{split}_{measure}")
        axes.set(xlabel=short(key), ylabel=f"{label} {heading(measure)}")
        axes.tick_params(labelleft=True)
        if not numeric:
            axes.set_xticks(range(len(values)), [*map(short, values)], rotation=20, ha="right")
        elif 0 < 10 * min(places.values()) <= max(places.values()):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.xaxis.set_major_locator(LogLocator(numticks=6))
            axes.xaxis.set_minor_formatter(NullFormatter())
    add_legend(figure, analysis, list(by_arm))
    caption = (
        f"{words(measure).capitalize()} against {key}: mean and standard deviation over seeds. "
        "The ring is each arm's choice, made on validation data alone."
    )
    drawn = [group for groups in by_arm.values() for group in groups]
    points = [group.values(f"{split}_{measure}") for group in drawn for split in splits]
    if measure != "loss" and (limits := _without_collapses(points)):
        all_axes[0].set_ylim(limits)
        caption += " Means far below the rest are off the scale; the grid's table has them."
    if len(analysis.grid_keys) > 1:
        caption += " Lines keep the other settings at that choice; pale markers are the rest."
    if any(record.status == "diverged" for record in analysis.records):
        caption += " A cross on the axis marks a value at which a run diverged."
    return Drawn(figure, caption)


def _without_collapses(points: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """Limits in percent, if a few points that failed to learn would flatten all the others."""
    scored = [values for values in points if values]
    if not scored:
        return None
    lower, upper = np.percentile([np.mean(values) for values in scored], [25, 75])
    fence = lower - max(1.5 * (upper - lower), 0.1)  # Tukey's, and ten points at least
    kept = [values for values in scored if np.mean(values) >= fence]
    if len(kept) == len(scored):
        return None
    return 100 * min(map(min, kept)) - 1, 100 * max(map(max, kept)) + 1


def _draw_grid_arm(
    axes: Axes,
    analysis: Analysis,
    arm: str,
    groups: list[Group],
    key: str,
    places: Mapping[str, float],
    name: str,
) -> None:
    chosen, style, line = analysis.chosen[arm], look(analysis, arm), []
    scale = unit_of(analysis.measure).scale
    for group in groups:
        x = places[value_text(group.cell.grid[key])]
        mean, sd = (scale * figure for figure in mean_and_sd(group.values(name)))
        if group.cell.grid | {key: None} == chosen.cell.grid | {key: None}:
            line.append((x, mean, sd))
        else:
            axes.plot(x, mean, alpha=0.35, **style)
        if group is chosen:
            axes.plot(x, mean, "o", color=style["color"], markersize=11, fillstyle="none")
        if group.count("diverged"):
            on_axis = axes.get_xaxis_transform()
            axes.plot(
                x, 0, "x", color=style["color"], markersize=8, transform=on_axis, clip_on=False
            )
    if line:
        axes.errorbar(*np.array(sorted(line)).T, capsize=2, elinewidth=0.8, **style)


def cost(analysis: Analysis) -> Drawn | None:
    arms = [arm for arm, group in analysis.chosen.items() if group.values("test_accuracy")]
    if not arms:
        return None
    figure, (time, size) = panels(2, 2.6, sharey=True)
    for arm in arms:
        group, style = analysis.chosen[arm], look(analysis, arm, linestyle="")
        accuracy, spread = (100 * figure for figure in mean_and_sd(group.values("test_accuracy")))
        for axes, name in ((time, "epoch_seconds"), (size, "parameters")):
            x, x_spread = mean_and_sd(group.values(name))
            axes.errorbar(x, accuracy, spread, x_spread or None, elinewidth=0.8, **style)
    time.set(xlabel="training seconds per epoch", ylabel="test accuracy (%)")
    size.set_xlabel("parameters")
    low, high = size.get_xlim()
    size.set_xlim(low - 2, high + 2)  # arms can be equal, and the ticks must be whole numbers
    size.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    size.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    add_legend(figure, analysis, arms, linestyle="")
    return Drawn(figure, "Accuracy against time and size: mean and standard deviation over seeds.")
