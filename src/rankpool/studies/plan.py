"""What a study asks for: its arms, their grid values and the seeds."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rankpool.errors import InputError

# Settings under the names of `rankpool fit`'s flags, such as {"model.pool": "avg"}.
Settings = dict[str, Any]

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


@dataclass
class Cell:
    """One arm at one point of its grid. It has a run for each seed."""

    arm: str
    overrides: Settings = field(default_factory=dict)
    grid: Settings = field(default_factory=dict)
    seeds: list[int] = field(default_factory=list)

    @property
    def folder(self) -> str:
        """Where its runs are, below the study's folder. This also identifies the cell."""
        parts = [self.arm, grid_text(dict(sorted(self.grid.items())), ",")]
        return "/".join(["runs", *(_folder_name(part) for part in parts if part)])

    @property
    def label(self) -> str:
        return f"{self.arm} ({grid_text(self.grid)})" if self.grid else self.arm


@dataclass
class Plan:
    """A study. Without a `baseline`, the first arm is the one that the others are compared with.

    A run gets `settings`, then `flags`, then its cell's overrides and grid values; the later wins.
    """

    name: str
    cells: list[Cell]
    settings: Settings = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    note: str = ""
    baseline: str | None = None

    def own_settings(self, cell: Cell) -> Settings:
        return self.settings | cell.overrides | cell.grid

    def config_arguments(self, cell: Cell) -> list[str]:
        settings = self.own_settings(cell)
        return as_flags({"config": settings["config"]}) if "config" in settings else []

    def arguments(self, cell: Cell) -> list[str]:
        """The arguments of `rankpool fit` that all of the cell's runs share."""
        shared, own = (
            as_flags({key: value for key, value in settings.items() if key != "config"})
            for settings in (self.settings, cell.overrides | cell.grid)
        )
        return [*self.config_arguments(cell), *shared, *self.flags, *own]

    def sources(self, cell: Cell) -> dict[str, Cell]:
        """The cells whose runs this one starts from, by the setting that names each."""
        settings = self.own_settings(cell)
        return {
            key: self._source(cell, str(settings[key]).removeprefix(REFERENCE_PREFIX))
            for key in REFERRING
            if str(settings.get(key)).startswith(REFERENCE_PREFIX)
        }

    def _source(self, cell: Cell, arm: str) -> Cell:
        matches = [c for c in self.cells if c.arm == arm and c.grid.items() <= cell.grid.items()]
        if not matches:
            has_arm = any(other.arm == arm for other in self.cells)
            lack = "has no runs at the same grid values" if has_arm else "is not in the study"
            raise InputError(f"The arm {cell.label} starts from the arm {arm!r}, which {lack}.")
        return max(matches, key=lambda match: len(match.grid))

    def ordered(self) -> list[Cell]:
        """The cells, each after those that it starts from."""
        order: dict[str, Cell] = {}

        def visit(cell: Cell, chain: list[str]) -> None:
            if cell.label in chain:
                circle = " -> ".join([*chain, cell.label])
                raise InputError(f"Arms cannot start from each other in a circle: {circle}")
            if cell.folder not in order:
                for source in self.sources(cell).values():
                    visit(source, [*chain, cell.label])
                order[cell.folder] = cell

        for cell in self.cells:
            visit(cell, [])
        return list(order.values())

    def check(self, may_set: Sequence[str] = ()) -> None:
        """Refuse what no experiment could make right."""
        require_few_enough(sum(len(cell.seeds) for cell in self.cells))
        flagged = [flag[2:].partition("=")[0] for flag in self.flags if flag.startswith("--")]
        for key in [*flagged, *(key for cell in self.cells for key in self.own_settings(cell))]:
            if key in _RESERVED and key not in may_set:
                raise InputError(f"A study cannot set {key}: {_RESERVED[key]}.")
        for key in flagged:
            name = key.replace(".init_args.", ".")
            if all(name in cell.overrides | cell.grid for cell in self.cells):
                raise InputError(
                    f"--{key} would have no effect, because every arm sets it or has a grid over "
                    "it. Choose arms with --pools, and a grid's values with --grid."
                )


def require_few_enough(runs: int) -> None:
    if runs > MOST_RUNS:
        raise InputError(f"That makes {runs:,} runs, and a study takes up to {MOST_RUNS:,}.")


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    flags = []
    for key, value in settings.items():
        values = value if isinstance(value, list) else [value]
        if key == "plugins":
            flags += ["--plugins", *map(str, values)]
        elif key == "config":
            flags += [f"--config={name}" for name in values]
        else:
            flags.append(f"--{key}={value_text(value)}")
    return flags


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def grid_text(grid: Mapping[str, Any], separator: str = ", ") -> str:
    return separator.join(f"{key}={value_text(value)}" for key, value in grid.items())


def seeds_text(seeds: Sequence[int]) -> str:
    if len(seeds) > 2 and list(seeds) == list(range(seeds[0], seeds[0] + len(seeds))):
        return f"{seeds[0]} to {seeds[-1]}"
    return ", ".join(map(str, seeds))


def _folder_name(text: str) -> str:
    """A name that is safe on any file system, and another one for any other text."""
    safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", text.lower())[:80].strip(".")
    if safe == text:
        return text
    return f"{safe}~{hashlib.sha256(text.encode()).hexdigest()[:8]}"
