"""Choosing each arm's grid values on one experiment, and comparing the arms there."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rankpool.checks import check_choice
from rankpool.config.settings import value_text
from rankpool.errors import InputError
from rankpool.identity import edited_code
from rankpool.studies.folder import Study
from rankpool.studies.plan import MEASURES, Cell
from rankpool.studies.records import ALWAYS, FIGURES, Group, Record, lacks
from rankpool.studies.statistics import Comparison, compare

Place = tuple[str, str]  # an experiment and an arm


def analyse(
    path: Path, baseline: str | None = None, judge_by: str | None = None
) -> list["Analysis"]:
    """An analysis of each experiment, with verdicts that are corrected over all of them."""
    names = Study.read(path).plan.experiments or [""]
    family = [Analysis(path, baseline, judge_by, name) for name in names]
    for analysis in family:
        analysis.family = family
    return family


def direction(measure: str) -> int:
    """1 where more is better, and -1 where less is."""
    return -1 if measure.endswith("loss") else 1


class Analysis:
    """A study's results on one experiment.

    Attributes:
        groups: Every cell of each arm. The baseline is the first arm.
        chosen: The one that stands for each arm.
        measure: What that choice and the verdicts go by.
        family: The experiments, this among them, whose comparisons are corrected together.
    """

    def __init__(
        self,
        path: Path,
        baseline: str | None = None,
        judge_by: str | None = None,
        experiment: str = "",
    ) -> None:
        self.study, self.experiment, self.family = Study.read(path), experiment, [self]
        plan = self.study.plan
        self.baseline = plan.checked_baseline(baseline)
        groups = [Group.read(c, self.study) for c in plan.cells if c.experiment == experiment]
        self.groups = {
            arm: own
            for arm in [self.baseline, *plan.arms]
            if (own := [group for group in groups if group.cell.arm == arm])
        }
        self.measure = _measure(groups, judge_by or plan.judge_by)
        self.chosen = {arm: choose(own, self.measure) for arm, own in self.groups.items()}
        self._comparisons: dict[str, dict[str, Comparison]] = {}
        identities = [record.identity for record in self.records if record.identity]
        self.edited_code = edited_code(identities)
        if mixed := edited_code(identities, self.study.accepted_code):
            raise InputError(
                f"The runs in {path} cannot be compared: the code of {', '.join(mixed)} changed "
                "between them. Run the study again with --redo, or with --accept_code."
            )

    @property
    def records(self) -> list[Record]:
        return [r for groups in self.groups.values() for group in groups for r in group.records]

    @cached_property
    def grid_keys(self) -> list[str]:
        return list(dict.fromkeys(key for r in self.records for key in r.run.cell.grid))

    @property
    def name(self) -> str:
        """The experiment's name in the study, or else the one that its runs have."""
        saved = (record.settings["name"] for record in self.records if "name" in record.settings)
        return self.experiment or next(saved, self.study.plan.name)

    @property
    def measures(self) -> list[str]:
        """Those that are reported, the deciding one first."""
        return list(dict.fromkeys([self.measure, "accuracy", "loss"]))

    @cached_property
    def apart(self) -> list[str]:
        """The arms that were tested on other data than the baseline, and so get no verdict."""
        theirs = self.chosen[self.baseline].test_set
        return [
            arm
            for arm, group in self.chosen.items()
            if any(a and b and a != b for a, b in zip(group.test_set, theirs, strict=True))
        ]

    @cached_property
    def is_search(self) -> bool:
        """Whether the runs were scored on validation data alone."""
        results = [record.result for record in self.records if record.result]
        return bool(results) and not any("test" in result for result in results)

    @property
    def verdicts(self) -> dict[str, Comparison]:
        return {} if self.is_search else self.against_baseline(f"test_{self.measure}")

    def against_baseline(self, name: str) -> dict[str, Comparison]:
        if name not in self._comparisons:
            # The verdicts are one family even where the experiments go by different measures.
            decides = name == f"test_{self.measure}"
            tables = [a._paired(f"test_{a.measure}" if decides else name) for a in self.family]
            runs = pd.concat(tables).rename(columns={"score": name})
            looks = {place: own for a in self.family for place, own in a.looks.items()}
            self._comparisons[name] = self._own(against_baseline(runs, name, self.baseline, looks))
        return self._comparisons[name]

    def against_pretrained(self, name: str) -> dict[str, Comparison]:
        return self._own(against_pretrained(self.runs, name, self.looks))

    def _paired(self, name: str) -> pd.DataFrame:
        runs = self.runs.reindex(columns=["experiment", "arm", "seed", "status", "chosen"])
        runs["score"] = self.runs.get(name, math.nan)
        runs.loc[runs.arm.isin(self.apart), "score"] = math.nan
        return runs

    def _own(self, tests: Mapping[Place, Comparison]) -> dict[str, Comparison]:
        return {arm: test for (experiment, arm), test in tests.items() if experiment == self.name}

    @cached_property
    def looks(self) -> dict[Place, list[int]]:
        """A study that recorded no looks has had one."""
        return {
            (self.name, arm): self.study.looks.get(group.cell.series) or [len(group.records)]
            for arm, group in self.chosen.items()
        }

    def grid_values(self, cell: Cell) -> dict[str, Any]:
        own = {k: v if isinstance(v, int | float) else value_text(v) for k, v in cell.grid.items()}
        return {key: own.get(key) for key in self.grid_keys}

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for every run, finished or not. `chosen` marks those that stand for their arm."""

        def row(record: Record) -> dict[str, Any]:
            run, positions = record.run, record.result.get("rank_positions", {})
            return (
                {"experiment": self.name, "arm": run.cell.arm, "seed": run.seed}
                | {name: record.figure(name) for name in ALWAYS}
                | self.grid_values(run.cell)
                | {"status": record.status, "chosen": self.chosen[run.cell.arm].cell is run.cell}
                | {name: record.figure(name) for name in FIGURES}
                | {
                    "folder": run.folder.path.relative_to(run.study).as_posix(),
                    "error": run.error(),
                }
                | {f"position/{layer}": position for layer, position in positions.items()}
            )

        table = pd.DataFrame(map(row, self.records), dtype=object)
        table = table.map(lambda cell: math.nan if cell is None else cell)
        unknown = [name for name in FIGURES.keys() - ALWAYS if table[name].isna().all()]
        return table.drop(columns=unknown)


def against_baseline(
    runs: pd.DataFrame, column: str, baseline: str, looks: Mapping[Place, list[int]] | None = None
) -> dict[Place, Comparison]:
    """Each arm in a table like `runs.csv` against the baseline on the same experiment.

    Without `looks`, the table is final.
    """
    scores = _by_seed(runs, column)
    bases = {place: (place[0], baseline) for place in scores if place[1] != baseline}
    pairs = {place: (scores[place], scores[base]) for place, base in bases.items()}
    by_pair = {place: (looks[place], looks[bases[place]]) for place in pairs} if looks else None
    tests = compare(pairs, higher_is_better=direction(column) > 0, looks=by_pair)
    lost = runs[runs.chosen & (runs.status == "diverged")]
    diverged = set(zip(lost.experiment, lost.arm, strict=True))
    for place, base in bases.items():
        # The seeds that survive flatter an arm, so one that diverged cannot win, nor be bounded.
        if {"better": place, "worse": base}.get(tests[place].verdict) in diverged:
            tests[place] = replace(tests[place], verdict="inconclusive")
        if diverged & {place, base}:
            tests[place] = replace(tests[place], bound_low=math.nan, bound_high=math.nan)
    return tests


def against_pretrained(
    runs: pd.DataFrame, column: str, looks: Mapping[Place, list[int]] | None = None
) -> dict[Place, Comparison]:
    """Each two-phase arm against its own networks at the switch."""
    after, before = _by_seed(runs, column), _by_seed(runs, f"pretrained_{column}")
    pairs = {place: (after[place], own) for place, own in before.items() if own}
    by_pair = {place: (looks[place],) for place in pairs} if looks else None
    return compare(pairs, higher_is_better=direction(column) > 0, looks=by_pair)


def _by_seed(runs: pd.DataFrame, column: str) -> dict[Any, dict[Any, float]]:
    arms = runs[runs.chosen].set_index("seed").groupby(["experiment", "arm"], sort=False)
    return {place: own[column].dropna().to_dict() if column in own else {} for place, own in arms}


def _measure(groups: Sequence[Group], asked: str | None) -> str:
    """Unless another is asked for, the one by which the first arm's runs chose their epochs."""
    first = next((group.settings for group in groups if group.settings), {})
    measure = asked or first.get("model.select_by") or MEASURES[0]
    check_choice("judge_by", measure, MEASURES)
    for record in (record for group in groups for record in group.finished):
        if lacks(record.result, measure):
            raise InputError(
                f"{record.run.label} has no {measure}, which few-shot runs and those of format 1 "
                "lack. Give --judge_by accuracy or loss."
            )
    return measure


def choose(groups: Sequence[Group], measure: str) -> Group:
    """The grid point with the best mean validation score; the lower loss wins a tie.

    Points are compared on the seeds that all of them finished. One that diverged on any seed is
    passed over while another did not.
    """
    name = f"val_{measure}"
    scored = [group for group in groups if group.scores(name)]
    candidates = [group for group in scored if not group.count("diverged")] or scored
    if not candidates:
        return groups[0]
    shared = set.intersection(*(set(group.scores(name)) for group in candidates))

    def merit(group: Group, name: str) -> float:
        values = [r.figure(name) for r in group.finished if r.run.seed in shared or not shared]
        return direction(name) * round(float(np.mean(values)), 12)

    return max(candidates, key=lambda group: (merit(group, name), merit(group, "val_loss")))
