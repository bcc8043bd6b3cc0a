"""What a study asks for: its experiments, its arms, their grid values and the seeds."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

from rankpool.config.settings import Settings, value_text
from rankpool.errors import InputError

# With the value `arm:NAME`, these take that arm's run of the same seed.
REFERRING = ("finetune.weights_from", "finetune.pool_weights_from")
REFERENCE_PREFIX = "arm:"
_RESERVED = {
    "seed_everything": "choose the seeds with --seeds",
    "run_dir": "choose the folder with --out",
    "resume": "the same command continues a study",
    "ckpt_path": "an arm can start from finetune.weights_from",
    "print_config": "--dry_run lists the runs",
}
MOST_RUNS = 10_000
# What grid values and verdicts can go by. The first is that of runs without `model.select_by`.
MEASURES = ("accuracy", "balanced_accuracy", "loss")


@dataclass
class Cell:
    """One arm on one experiment, at one point of its grid. It has a run for each seed.

    Attributes:
        experiment: Empty in a study that has one `config` in place of `experiments`.
    """

    arm: str
    overrides: Settings = field(default_factory=dict)
    grid: Settings = field(default_factory=dict)
    seeds: list[int] = field(default_factory=list)
    experiment: str = ""

    @property
    def series(self) -> str:
        """Names the arm on this experiment, whatever the grid values."""
        return f"{folder_name(self.experiment)}/{self.arm}" if self.experiment else self.arm

    @property
    def folder(self) -> str:
        """Where its runs are, below the study's folder. This also identifies the cell."""
        parts = [self.experiment, self.arm, grid_text(dict(sorted(self.grid.items())), ",")]
        return "/".join(["runs", *(folder_name(part) for part in parts if part)])

    @property
    def label(self) -> str:
        label = f"{self.arm} ({grid_text(self.grid)})" if self.grid else self.arm
        return f"{label} on {self.experiment}" if self.experiment else label


@dataclass
class Plan:
    """A study. Without a `baseline`, the first arm is the one that the others are compared with.

    A run gets `settings`, then those of its experiment, then `flags`, then its cell's overrides and
    grid values; the later wins. Without `judge_by`, each experiment goes by its `model.select_by`.

    Attributes:
        former_defaults: For each `Cell.series`, those that it began with and that have changed.
    """

    name: str
    cells: list[Cell]
    settings: Settings = field(default_factory=dict)
    flags: Settings = field(default_factory=dict)
    note: str = ""
    baseline: str | None = None
    experiments: dict[str, Settings] = field(default_factory=dict)
    judge_by: str | None = None
    former_defaults: dict[str, Settings] = field(default_factory=dict)

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(cell.arm for cell in self.cells))

    def shared_settings(self, experiment: str) -> Settings:
        return self.settings | self.experiments.get(experiment, {})

    def own_settings(self, cell: Cell) -> Settings:
        return self.shared_settings(cell.experiment) | self.flags | cell.overrides | cell.grid

    def layers(self, cell: Cell) -> list[Any]:
        """The arguments of `resolve` that all of the cell's runs share."""
        layers = (self.shared_settings(cell.experiment), self.flags, cell.overrides | cell.grid)
        others = ({key: layer[key] for key in layer if key != "config"} for layer in layers)
        return [self.own_settings(cell).get("config"), *others]

    def sources(self, cell: Cell) -> dict[str, Cell]:
        """The cells whose runs this one starts from, by the setting that names each."""
        settings = self.own_settings(cell)
        return {
            key: self._source(cell, str(settings[key]).removeprefix(REFERENCE_PREFIX))
            for key in REFERRING
            if str(settings.get(key)).startswith(REFERENCE_PREFIX)
        }

    def _source(self, cell: Cell, arm: str) -> Cell:
        own = [c for c in self.cells if (c.experiment, c.arm) == (cell.experiment, arm)]
        matches = [c for c in own if c.grid.items() <= cell.grid.items()]
        if not matches:
            lack = "has no runs at the same grid values" if own else "is not in the study"
            raise InputError(f"The arm {cell.label} starts from the arm {arm!r}, which {lack}.")
        return max(matches, key=lambda match: len(match.grid))

    def ordered(self) -> list[Cell]:
        """The cells, each after those that it starts from."""
        cells = {cell.folder: cell for cell in self.cells}
        graph = {
            key: [s.folder for s in self.sources(cell).values()] for key, cell in cells.items()
        }
        try:
            return [cells[key] for key in TopologicalSorter(graph).static_order()]
        except CycleError as error:
            circle = " -> ".join(cells[key].label for key in error.args[1])
            raise InputError(f"Arms cannot start from each other in a circle: {circle}") from None

    def checked_baseline(self, other: str | None = None) -> str:
        """The arm to compare with, which every experiment must have."""
        baseline = other or self.baseline or self.arms[0]
        if baseline not in self.arms:
            raise InputError(f"There is no arm {baseline!r}. Choose from: {', '.join(self.arms)}.")
        covered = {cell.experiment for cell in self.cells if cell.arm == baseline}
        if lacking := [name for name in self.experiments if name not in covered]:
            raise InputError(
                f"The baseline, {baseline}, has no runs on {', '.join(lacking)}. "
                "Run the study there with it among the --pools."
            )
        return baseline

    def check(self, may_set: Sequence[str] = ()) -> None:
        """Refuse what no experiment could make right."""
        require_few_enough(sum(len(cell.seeds) for cell in self.cells))
        for key in (key for cell in self.cells for key in self.own_settings(cell)):
            if key in _RESERVED and key not in may_set:
                raise InputError(f"A study cannot set {key}: {_RESERVED[key]}.")
        for key in self.flags:
            if all(key in cell.overrides | cell.grid for cell in self.cells):
                raise InputError(
                    f"--{key} would have no effect, because every arm sets it or has a grid over "
                    "it. Choose arms with --pools, and a grid's values with --grid."
                )


def require_few_enough(runs: int) -> None:
    if runs > MOST_RUNS:
        raise InputError(f"That makes {runs:,} runs, and a study takes up to {MOST_RUNS:,}.")


def grid_text(grid: Mapping[str, Any], separator: str = ", ") -> str:
    return separator.join(f"{key}={value_text(value)}" for key, value in grid.items())


def seeds_text(seeds: Sequence[int]) -> str:
    if len(seeds) > 2 and list(seeds) == list(range(seeds[0], seeds[0] + len(seeds))):
        return f"{seeds[0]} to {seeds[-1]}"
    return ", ".join(map(str, seeds))


def folder_name(text: str) -> str:
    """A name that is safe on any file system, and another one for any other text."""
    safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", text.lower())[:80].strip(".")
    if safe == text:
        return text
    return f"{safe}~{hashlib.sha256(text.encode()).hexdigest()[:8]}"
