"""A study's runs as they are read from their folders."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from rankpool.config.settings import Settings, value_text
from rankpool.errors import InputError
from rankpool.identity import Identity
from rankpool.run_folder import SHIFTS
from rankpool.studies.folder import Run, Status, Study, differences
from rankpool.studies.plan import MEASURES, REFERRING, Cell

# The figures of a run, by their columns in `runs.csv`, and their paths in `result.json`.
ALWAYS = {name.replace(".", "_"): name for name in ("val.accuracy", "test.accuracy", "test.loss")}
FIGURES = {
    **ALWAYS,
    **{
        f"{split}.{measure}".replace(".", "_"): f"{split}.{measure}"
        for split in ("val", "test", "pretrained.test")
        for measure in MEASURES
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
    def read(cls, run: Run, study: Study) -> "Record":
        status = run.status()
        try:
            result = run.folder.read_result() if status == "finished" else {}
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"Cannot read {run.folder.result}: {error}") from None
        return cls(run, status, study.settings_of(run), result, run.identity() if result else None)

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

    @classmethod
    def read(cls, cell: Cell, study: Study) -> "Group":
        group = cls(cell, [Record.read(Run(cell, seed, study.path), study) for seed in cell.seeds])
        _require_alike(group)
        return group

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


def lacks(result: dict[str, Any], measure: str) -> bool:
    return any(measure not in result[split] for split in ("val", "test") if split in result)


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
