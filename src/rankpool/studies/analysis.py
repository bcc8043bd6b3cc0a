"""Reading a study's runs, choosing each arm's grid values, and comparing the arms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rankpool.config.settings import Settings, value_text
from rankpool.errors import InputError
from rankpool.identity import Identity, edited_code
from rankpool.run_folder import SHIFTS
from rankpool.studies.folder import Run, Status, Study, differences
from rankpool.studies.plan import REFERRING, Cell
from rankpool.studies.statistics import Comparison, compare

# The figures of a run, by their columns in `runs.csv`, and their paths in `result.json`.
_ALWAYS = {name.replace(".", "_"): name for name in ("val.accuracy", "test.accuracy", "test.loss")}
FIGURES = {
    **_ALWAYS,
    **{
        n.replace(".", "_"): n
        for n in ("val.loss", "pretrained.test.accuracy", "pretrained.test.loss")
    },
    **{f"shift{n}_{k}": f"test.shift{n}_{k}" for n in SHIFTS for k in ("accuracy", "consistency")},
    **{name: name for name in ("best_epoch", "epochs", "parameters", "epoch_seconds")},
}


@dataclass
class Record:
    """A run as the report found it. `result` is empty unless it finished."""

    run: Run
    status: Status
    settings: Settings
    result: dict[str, Any]
    identity: Identity | None

    @classmethod
    def read(cls, run: Run) -> "Record":
        status = run.status()
        try:
            result = run.folder.read_result() if status == "finished" else {}
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"Cannot read {run.folder.result}: {error}") from None
        return cls(
            run, status, run.saved_settings() or {}, result, run.identity() if result else None
        )

    def figure(self, name: str) -> float:
        """A number from the result by its name in `FIGURES`, or NaN."""
        if name == "epoch_seconds":  # the median leaves out the first epoch's compilation
            return float(np.median(self.result.get("time", {}).get(name) or math.nan))
        value: Any = self.result
        for key in FIGURES[name].split("."):
            value = (value or {}).get(key)
        return math.nan if value is None else value


@dataclass
class Group:
    """The runs of one cell."""

    cell: Cell
    records: list[Record]

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.status == "finished"]

    @property
    def settings(self) -> Settings:
        return next((record.settings for record in self.records if record.settings), {})

    def count(self, status: Status) -> int:
        return sum(record.status == status for record in self.records)

    def scores(self, name: str) -> dict[int, float]:
        figures = {record.run.seed: record.figure(name) for record in self.finished}
        return {seed: value for seed, value in figures.items() if math.isfinite(value)}

    def values(self, name: str) -> list[float]:
        return list(self.scores(name).values())

    @property
    def test_set(self) -> tuple[Any, Any]:
        """The size of its test, and the fingerprint of the data. Either may be unknown."""
        record = next(iter(self.finished), None)
        count = record and record.result.get("test", {}).get("count")
        return count, record and record.identity and record.identity.data["test"]

    def positions(self) -> dict[str, list[float]]:
        """Each rank-weighted layer's place from max (0) to average (1), on each seed."""
        positions: dict[str, list[float]] = {}
        for record in self.finished:
            for layer, position in record.result.get("rank_positions", {}).items():
                positions.setdefault(layer, []).append(position)
        return positions


class Analysis:
    """A study's results.

    Attributes:
        groups: Every cell of each arm. The baseline is the first arm.
        chosen: The one that stands for each arm.
    """

    def __init__(self, path: Path, baseline: str | None = None) -> None:
        self.study = Study.read(path)
        cells = self.study.plan.cells
        arms = list(dict.fromkeys(cell.arm for cell in cells))
        self.baseline = baseline or self.study.plan.baseline or arms[0]
        if self.baseline not in arms:
            raise InputError(f"There is no arm {baseline!r}. Choose from: {', '.join(arms)}.")
        self.groups: dict[str, list[Group]] = {arm: [] for arm in [self.baseline, *arms]}
        for cell in cells:
            group = Group(cell, [Record.read(Run(cell, seed, path)) for seed in cell.seeds])
            _require_alike(group)
            self.groups[cell.arm].append(group)
        self.chosen = {arm: choose(groups) for arm, groups in self.groups.items()}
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
        return list(dict.fromkeys(key for cell in self.study.plan.cells for key in cell.grid))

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

    @cached_property
    def accuracy(self) -> dict[str, Comparison]:
        return {} if self.is_search else self.against_baseline("test_accuracy")

    @cached_property
    def loss(self) -> dict[str, Comparison]:
        return self.against_baseline("test_loss")

    def against_baseline(self, name: str) -> dict[str, Comparison]:
        paired = self.runs.copy()
        paired.loc[paired.arm.isin(self.apart), name] = math.nan
        return against_baseline(paired, name, self.baseline, self.looks)

    def against_pretrained(self, name: str) -> dict[str, Comparison]:
        return against_pretrained(self.runs, name, self.looks)

    @cached_property
    def looks(self) -> dict[str, list[int]]:
        """A study that recorded no looks has had one."""
        return {
            arm: self.study.looks.get(arm) or [len(group.records)]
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
                {"arm": run.cell.arm, "seed": run.seed}
                | {name: record.figure(name) for name in _ALWAYS}
                | self.grid_values(run.cell)
                | {"status": record.status, "chosen": self.chosen[run.cell.arm].cell is run.cell}
                | {name: record.figure(name) for name in FIGURES}
                | {
                    "folder": run.folder.path.relative_to(run.study).as_posix(),
                    "error": run.error(),
                }
                | {f"position/{layer}": position for layer, position in positions.items()}
            )

        table = pd.DataFrame(map(row, self.records), dtype=object).fillna(math.nan)
        unknown = [name for name in FIGURES.keys() - _ALWAYS if table[name].isna().all()]
        return table.drop(columns=unknown).infer_objects()


def against_baseline(
    runs: pd.DataFrame, column: str, baseline: str, looks: Mapping[str, list[int]] | None = None
) -> dict[str, Comparison]:
    """Each arm in a table like `runs.csv` against the baseline. Without `looks`, it is final."""
    scores = _by_seed(runs, column)
    pairs = {arm: (own, scores[baseline]) for arm, own in scores.items() if arm != baseline}
    by_pair = {arm: (looks[arm], looks[baseline]) for arm in pairs} if looks else None
    comparisons = compare(pairs, higher_is_better=not column.endswith("loss"), looks=by_pair)
    diverged = set(runs.arm[runs.chosen & (runs.status == "diverged")])
    for arm, comparison in comparisons.items():
        # The seeds that survive flatter an arm, so one that diverged cannot win, nor be bounded.
        if {"better": arm, "worse": baseline}.get(comparison.verdict) in diverged:
            comparisons[arm] = replace(comparison, verdict="inconclusive")
        if diverged & {arm, baseline}:
            comparisons[arm] = replace(comparisons[arm], bound_low=math.nan, bound_high=math.nan)
    return comparisons


def against_pretrained(
    runs: pd.DataFrame, column: str, looks: Mapping[str, list[int]] | None = None
) -> dict[str, Comparison]:
    """Each two-phase arm against its own networks at the switch."""
    after, before = _by_seed(runs, column), _by_seed(runs, f"pretrained_{column}")
    pairs = {arm: (after[arm], own) for arm, own in before.items() if own}
    by_pair = {arm: (looks[arm],) for arm in pairs} if looks else None
    return compare(pairs, higher_is_better=not column.endswith("loss"), looks=by_pair)


def _by_seed(runs: pd.DataFrame, column: str) -> dict[Any, dict[Any, float]]:
    arms = runs[runs.chosen].set_index("seed").groupby("arm", sort=False)
    return {arm: own[column].dropna().to_dict() if column in own else {} for arm, own in arms}


def choose(groups: Sequence[Group]) -> Group:
    """The grid point with the best mean validation accuracy; the lower loss wins a tie.

    Points are compared on the seeds that all of them finished. One that diverged on any seed is
    passed over while another did not.
    """
    scored = [group for group in groups if group.scores("val_accuracy")]
    candidates = [group for group in scored if not group.count("diverged")] or scored
    if not candidates:
        return groups[0]
    shared = set.intersection(*(set(group.scores("val_accuracy")) for group in candidates))

    def mean(group: Group, name: str) -> float:
        values = [r.figure(name) for r in group.finished if r.run.seed in shared or not shared]
        return round(float(np.mean(values)), 12)

    return max(candidates, key=lambda g: (mean(g, "val_accuracy"), -mean(g, "val_loss")))


def _require_alike(group: Group) -> None:
    known = [record.identity for record in group.finished if record.identity]
    for change in (change for identity in known for change in known[0].changes(identity)):
        raise InputError(
            f"The runs of {group.cell.label} cannot be averaged: {change}. Use --redo."
        )
    for record in group.finished:
        by_content = len(known) == len(group.finished)
        changed = (
            differences(group.settings, record.settings, by_content) if record.settings else {}
        )
        for key in changed.keys() - set(REFERRING):
            raise InputError(
                f"The runs of {group.cell.label} cannot be averaged: {key} is "
                f"{value_text(changed[key][1])} in {record.run.folder.path} and "
                f"{value_text(changed[key][0])} in another."
            )
