"""The report's tables, as plain text cells that any markup can take."""

import math
from collections.abc import Iterable, Sequence

from rankpool.config.settings import value_text
from rankpool.run_folder import SHIFTS
from rankpool.studies.analysis import Analysis
from rankpool.studies.ranking import merits, ranking, shown_figure
from rankpool.studies.records import Group
from rankpool.studies.report import prose
from rankpool.studies.report.markup import Strong, Table
from rankpool.studies.report.numbers import (
    LOSS,
    PERCENT,
    POSITION,
    SECONDS,
    heading,
    p_text,
    seeds_needed_text,
    unit_of,
    words,
)
from rankpool.studies.statistics import Comparison, mean_and_sd

_ARROWS = {"better": "↑ ", "worse": "↓ "}


def leading_table(family: Sequence[Analysis]) -> Table:
    """Arms by experiments."""
    merit, ranks, baseline = merits(family), ranking(family), family[0].baseline

    def cell(analysis: Analysis, arm: str) -> str:
        if (group := analysis.chosen.get(arm)) is None:
            return "not run"
        scores = unit_of(analysis.measure).spread(group.values(shown_figure(analysis)))
        text = _ARROWS.get(analysis.verdicts.get(arm, Comparison(())).verdict, "") + scores
        if len(group.finished) < len(group.records):
            text += f" ({_seed_count(group)})"
        text += " (other data)" * (arm in analysis.apart)
        is_best = merit[analysis.name][arm] == merit[analysis.name].max() > -math.inf
        return Strong(text) if is_best else text.strip()

    unit = unit_of(family[0].measure)
    rows = [
        [
            str(arm),
            *(cell(analysis, str(arm)) for analysis in family),
            POSITION.text(rank),
            "diverged" if math.isinf(shortfall) else unit.text(shortfall),
        ]
        for arm, rank, shortfall in ranks.itertuples()
    ]
    measures = {
        a.name: f"{'validation' if a.is_search else 'test'} {heading(a.measure)}" for a in family
    }
    seeds = sorted({len(group.records) for a in family for group in a.chosen.values()})
    caption = (
        f"Mean ± sd of {prose.by_name(measures)} over {' or '.join(map(str, seeds))} "
        f"seed{'s' * (seeds != [1])}; the best mean is bold. The mean rank (1 is best) and the "
        "worst shortfall against an experiment's best arm describe the means, and are not tests."
    )
    if any(analysis.verdicts for analysis in family):
        caption += (
            f" ↑ and ↓ mark an arm that is better or worse than {baseline}, by paired t-tests that "
            "are corrected for the whole table and for repeated looks."
        )
    if any(len(g.finished) < len(g.records) for a in family for g in a.chosen.values()):
        caption += " In brackets: the runs that finished. An arm that diverged ranks last there."
    if ranks.mean_rank.isna().any():
        caption += " Only arms with a score on every experiment are ranked."
    if shortened := [a.name for a in family if prose.shortening(a)]:
        caption += f" Shortened: {', '.join(shortened)}."
    return Table(caption, ["Arm", *merit, "Mean rank", "Worst shortfall"], rows, words=["Arm"])


def paper_tables(analysis: Analysis) -> dict[str, Table]:
    """The tables that the study has figures for. The first is its main one."""
    tables: dict[str, Table] = {}
    if not analysis.is_search:
        tables |= {measure: _verdict_table(analysis, measure) for measure in analysis.measures}
        tables |= {"pretrained": _pretrained_table(analysis), "chosen": _chosen_table(analysis)}
    if analysis.is_search or analysis.grid_keys:
        tables["grid"] = _grid_table(analysis)
    tables |= {
        "shifts": _shift_table(analysis),
        "positions": _position_table(analysis),
        "cost": _cost_table(analysis),
    }
    return {name: table for name, table in tables.items() if len(table.header) > 1}


def _on(analysis: Analysis) -> str:
    return f" on {analysis.experiment}" if analysis.experiment else ""


def _verdict_table(analysis: Analysis, measure: str) -> Table:
    name, unit = f"test_{measure}", unit_of(measure)
    caption = f"Test {words(measure)}" + " (cross-entropy)" * (measure == "loss")
    if measure == analysis.measure:
        family = "the arms and experiments" if len(analysis.family) > 1 else "the arms"
        caption += (
            f" on {prose.setting(analysis)}: mean ± sd over seeds, each at its best epoch on "
            f"validation data. Differences from {analysis.baseline} are paired by seed, with 95% t "
            f"intervals; p and the verdict are corrected for {family} (Holm) and for repeated "
            "looks."
        )
    else:
        caption += f" of the same networks{_on(analysis)}, compared in the same way."
    tests, rows = analysis.against_baseline(name), []
    for arm, group in analysis.chosen.items():
        test = tests.get(arm, Comparison((), verdict="baseline"))
        figures = [unit.spread(group.values(name)), unit.difference(test), p_text(test.p_adjusted)]
        needed = seeds_needed_text(test.seeds_needed)
        rows.append([arm, _seed_count(group), *figures, _verdict_cell(test), needed])
    title = heading(measure).capitalize()
    header = ["Arm", "Seeds", title, "Difference [95% CI]", "p", "Verdict", "To settle"]
    table = Table(caption + _caveats(tests.values()), header, rows)
    if "To settle" in table.header:
        table.caption += " To settle: about how many seeds in all would decide it."
    if any(len(group.finished) < len(group.records) for group in analysis.chosen.values()):
        table.caption += " Runs that diverged, failed or did not finish have no score."
    return table


def _verdict_cell(test: Comparison) -> str:
    return f"{test.verdict} ({test.caveat})" if test.caveat else test.verdict or "none"


def _caveats(tests: Iterable[Comparison]) -> str:
    """Each table explains its own, because it goes into a paper alone."""
    found = sorted({test.caveat for test in tests if test.caveat})
    return "".join(f" Inconclusive ({caveat}): {prose.CAVEATS[caveat]}" for caveat in found)


def _seed_count(group: Group) -> str:
    done, planned = len(group.finished), len(group.records)
    return str(done) if done == planned else f"{done} of {planned}"


def _pretrained_table(analysis: Analysis) -> Table:
    gains, losses = (analysis.against_pretrained(f"test_{name}") for name in ("accuracy", "loss"))
    rows = [
        [
            arm,
            PERCENT.spread(analysis.chosen[arm].values("pretrained_test_accuracy")),
            PERCENT.difference(gain),
            LOSS.difference(losses.get(arm)),
        ]
        for arm, gain in gains.items()
    ]
    caption = (
        f"Gain of each arm{_on(analysis)} over its own pretrained networks, on test data. It "
        f"includes the effect of training for longer; the difference from {analysis.baseline} is "
        "the one to judge by."
    )
    return Table(caption, ["Arm", "Pretrained (%)", "Gain [95% CI]", "Loss change [95% CI]"], rows)


def _grid_cells(group: Group, keys: list[str]) -> list[str]:
    return [value_text(group.cell.grid[key]) if key in group.cell.grid else "" for key in keys]


def _chosen_table(analysis: Analysis) -> Table:
    keys, measure = analysis.grid_keys, analysis.measure
    rows = [
        [arm, *_grid_cells(group, keys), unit_of(measure).spread(group.values(f"val_{measure}"))]
        for arm, group in analysis.chosen.items()
        if keys
    ]
    caption = (
        f"The grid values that stand for each arm{_on(analysis)}, chosen by mean validation "
        f"{words(measure)}."
    )
    return Table(caption, ["Arm", *keys, _title("val", measure)], rows)


def _title(split: str, measure: str) -> str:
    name = " (%)" if measure == "accuracy" else f" {heading(measure)}"
    return {"val": "Validation", "test": "Test"}[split] + name


def _grid_table(analysis: Analysis) -> Table:
    keys = analysis.grid_keys
    shown = [*(("val", measure) for measure in analysis.measures), ("test", analysis.measure)]
    rows = [
        [
            arm,
            *_grid_cells(group, keys),
            _seed_count(group),
            *(unit_of(name).spread(group.values(f"{split}_{name}")) for split, name in shown),
            "chosen" if group is analysis.chosen[arm] and len(groups) > 1 else "",
        ]
        for arm, groups in analysis.groups.items()
        for group in groups
    ]
    header = ["Arm", *keys, "Seeds", *(_title(*column) for column in shown), "Chosen"]
    caption = f"Everything tried on {prose.setting(analysis)}: mean ± sd over seeds."
    return Table(caption, header, rows)


def _shift_table(analysis: Analysis) -> Table:
    rows = []
    shown: list[Comparison] = []
    for pixels in SHIFTS:
        accuracy, consistency = (f"shift{pixels}_{n}" for n in ("accuracy", "consistency"))
        tests = analysis.against_baseline(consistency)
        shown += tests.values()
        rows += [
            [
                arm,
                f"{pixels} px",
                PERCENT.spread(group.values(accuracy)),
                PERCENT.spread(group.values(consistency)),
                PERCENT.difference(tests.get(arm)),
                _verdict_cell(tests[arm]) if arm in tests else "baseline",
            ]
            for arm, group in analysis.chosen.items()
            if group.values(accuracy)
        ]
    caption = (
        f"Test images{_on(analysis)}, moved by one and two pixels. Consistency is the share of "
        f"predictions that stay the same; the difference from {analysis.baseline} and the verdict "
        "are about it."
    )
    header = ["Arm", "Shift", "Accuracy (%)", "Consistency (%)", "Difference [95% CI]", "Verdict"]
    return Table(caption + _caveats(shown), header, rows)


def _position_table(analysis: Analysis) -> Table:
    rows = [
        [
            arm,
            layer,
            POSITION.spread(values),
            f"{POSITION.text(min(values))} to {POSITION.text(max(values))}",
        ]
        for arm, group in analysis.chosen.items()
        for layer, values in group.positions().items()
    ]
    caption = (
        f"Where each layer's rank weights ended{_on(analysis)}: their mean rank, scaled so that "
        "max pooling is 0, average pooling is 1 and min pooling is 2."
    )
    return Table(caption, ["Arm", "Layer", "Position", "Range over seeds"], rows)


def _cost_table(analysis: Analysis) -> Table:
    rows = [
        [
            arm,
            f"{mean_and_sd(group.values('parameters'))[0]:,.0f}",
            SECONDS.spread(group.values("epoch_seconds")),
            PERCENT.spread(group.values("test_accuracy")),
        ]
        for arm, group in analysis.chosen.items()
        if group.values("parameters")
    ]
    caption = (
        f"Size, and the training time of each run's median epoch{_on(analysis)}. It is wall-clock "
        "time, so it depends on what else the machine was doing, the study's other runs included."
    )
    return Table(caption, ["Arm", "Parameters", "Seconds per epoch", "Accuracy (%)"], rows)


def run_table(analysis: Analysis) -> Table:
    keys = analysis.grid_keys
    shown = [("val", analysis.measure), *(("test", measure) for measure in analysis.measures)]
    rows = [
        [
            arm,
            *_grid_cells(group, keys),
            str(record.run.seed),
            record.status,
            *(unit_of(name).text(record.figure(f"{split}_{name}")) for split, name in shown),
            record.run.error(),
        ]
        for arm, groups in analysis.groups.items()
        for group in groups
        for record in group.records
    ]
    header = ["Arm", *keys, "Seed", "Status", *(_title(*column) for column in shown), "Error"]
    return Table(f"Every run{_on(analysis)}, as in runs.csv.", header, rows)
