"""The report's tables, as plain text cells that any markup can take."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from rankpool.config.settings import value_text
from rankpool.run_folder import SHIFTS
from rankpool.studies.analysis import Analysis, Group
from rankpool.studies.report import prose
from rankpool.studies.report.numbers import (
    LOSS,
    PERCENT,
    POSITION,
    SECONDS,
    Unit,
    p_text,
    seeds_needed_text,
)
from rankpool.studies.statistics import Comparison, mean_and_sd


@dataclass
class Table:
    """`words` names the columns that are aligned left. A column with no content is left out."""

    caption: str
    header: list[str]
    rows: list[list[str]]
    words: Collection[str] = ("Arm", "Verdict", "Layer", "Status", "Error", "Chosen")

    def __post_init__(self) -> None:
        used = [i for i in range(len(self.header)) if any(row[i] for row in self.rows)]
        self.header = [self.header[i] for i in used]
        self.rows = [[row[i] for i in used] for row in self.rows]

    @property
    def is_numeric(self) -> list[bool]:
        return [name not in self.words for name in self.header]


def paper_tables(analysis: Analysis) -> dict[str, Table]:
    """The tables that the study has figures for. The first is its main one."""
    tables: dict[str, Table] = {}
    if not analysis.is_search:
        tables |= {"accuracy": _accuracy_table(analysis), "loss": _loss_table(analysis)}
        tables |= {"pretrained": _pretrained_table(analysis), "chosen": _chosen_table(analysis)}
    if analysis.is_search or analysis.grid_keys:
        tables["grid"] = _grid_table(analysis)
    tables |= {
        "shifts": _shift_table(analysis),
        "positions": _position_table(analysis),
        "cost": _cost_table(analysis),
    }
    return {name: table for name, table in tables.items() if len(table.header) > 1}


def _accuracy_table(analysis: Analysis) -> Table:
    caption = (
        f"Test accuracy on {prose.setting(analysis)}: mean ± sd over seeds, each at its best "
        f"epoch on validation data. Differences from {analysis.baseline} are paired by seed, "
        "with 95% t intervals; p and the verdict are corrected for the arms (Holm) and for "
        "repeated looks."
    )
    return _verdict_table(analysis, caption, "Accuracy (%)", "test_accuracy", PERCENT)


def _loss_table(analysis: Analysis) -> Table:
    caption = "Test loss (cross-entropy) of the same networks, compared in the same way."
    return _verdict_table(analysis, caption, "Loss", "test_loss", LOSS)


def _verdict_table(analysis: Analysis, caption: str, title: str, name: str, unit: Unit) -> Table:
    tests, rows = analysis.against_baseline(name), []
    for arm, group in analysis.chosen.items():
        test = tests.get(arm, Comparison((), verdict="baseline"))
        figures = [unit.spread(group.values(name)), unit.difference(test), p_text(test.p_adjusted)]
        needed = seeds_needed_text(test.seeds_needed)
        rows.append([arm, _seed_count(group), *figures, _verdict_cell(test), needed])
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
        "Gain of each arm over its own pretrained networks, on test data. It includes the effect "
        f"of training for longer; the difference from {analysis.baseline} is the one to judge by."
    )
    return Table(caption, ["Arm", "Pretrained (%)", "Gain [95% CI]", "Loss change [95% CI]"], rows)


def _grid_cells(group: Group, keys: list[str]) -> list[str]:
    return [value_text(group.cell.grid[key]) if key in group.cell.grid else "" for key in keys]


def _chosen_table(analysis: Analysis) -> Table:
    keys = analysis.grid_keys
    rows = [
        [arm, *_grid_cells(group, keys), PERCENT.spread(group.values("val_accuracy"))]
        for arm, group in analysis.chosen.items()
        if keys
    ]
    caption = "The grid values that stand for each arm, chosen by mean validation accuracy."
    return Table(caption, ["Arm", *keys, "Validation (%)"], rows)


def _grid_table(analysis: Analysis) -> Table:
    keys = analysis.grid_keys
    rows = [
        [
            arm,
            *_grid_cells(group, keys),
            _seed_count(group),
            PERCENT.spread(group.values("val_accuracy")),
            LOSS.spread(group.values("val_loss")),
            PERCENT.spread(group.values("test_accuracy")),
            "chosen" if group is analysis.chosen[arm] and len(groups) > 1 else "",
        ]
        for arm, groups in analysis.groups.items()
        for group in groups
    ]
    header = ["Arm", *keys, "Seeds", "Validation (%)", "Validation loss", "Test (%)", "Chosen"]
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
        "Test images moved by one and two pixels. Consistency is the share of predictions that "
        f"stay the same; the difference from {analysis.baseline} and the verdict are about it."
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
        "Where each layer's rank weights ended: their mean rank, scaled so that max pooling is 0, "
        "average pooling is 1 and min pooling is 2."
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
        "Size, and the training time of each run's median epoch. It is wall-clock time, so it "
        "depends on what else the machine was doing, the study's other runs included."
    )
    return Table(caption, ["Arm", "Parameters", "Seconds per epoch", "Accuracy (%)"], rows)


def run_table(analysis: Analysis) -> Table:
    keys = analysis.grid_keys
    rows = [
        [
            arm,
            *_grid_cells(group, keys),
            str(record.run.seed),
            record.status,
            *(PERCENT.text(record.figure(f"{split}_accuracy")) for split in ("val", "test")),
            LOSS.text(record.figure("test_loss")),
            record.run.error(),
        ]
        for arm, groups in analysis.groups.items()
        for group in groups
        for record in group.records
    ]
    header = ["Arm", *keys, "Seed", "Status", "Validation (%)", "Test (%)", "Test loss", "Error"]
    return Table("Every run, as in runs.csv.", header, rows)
