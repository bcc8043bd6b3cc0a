"""A study's folder: `study.json`, which lists its runs, and the state of each run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from rankpool.checks import check_format
from rankpool.config.saved import read_config
from rankpool.config.settings import FREE_SETTINGS, Settings, as_flags, flatten, read_flags
from rankpool.errors import InputError
from rankpool.files import write_json
from rankpool.identity import Identity
from rankpool.run_folder import RunFolder, has_contents, locked
from rankpool.studies.plan import Cell, Plan

STUDY_FORMAT = 2
Status = Literal["finished", "diverged", "failed", "unfinished"]

_PUBLIC = [f"rankpool.data.{name}" for name in ("Digits", "FashionMNIST", "CIFAR10", "Omniglot")]
# More epochs would make a resumed run the same run, but not the same arm.
_IRRELEVANT = ("name", "seed_everything", *(set(FREE_SETTINGS) - {"trainer.max_epochs"}))


@dataclass(frozen=True)
class Run:
    """One seed of a cell."""

    cell: Cell
    seed: int
    study: Path

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.study / self.cell.folder / f"seed{self.seed}")

    @property
    def label(self) -> str:
        return f"{self.cell.label}, seed {self.seed}"

    def status(self) -> Status:
        if self.folder.result.exists():
            return "finished"
        return self._failure().get("status", "unfinished")

    def error(self) -> str:
        return self._failure().get("error", "")

    def record_failure(self, status: Status, error: str, traceback: str = "") -> None:
        write_json(self.folder.failure, {"status": status, "error": error, "traceback": traceback})

    def _failure(self) -> dict[str, Any]:
        return _read_json(self.folder.failure) if self.folder.failure.exists() else {}

    def identity(self) -> Identity | None:
        return Identity.read(self.folder.identity)


@dataclass
class Study:
    """What `study.json` holds.

    Attributes:
        threads: CPU threads of each run. Sums depend on it, so it stays as it first was.
        full_epochs: For each `Cell.series`, the length of its experiment before any override.
        accepted_code: The digests of edited code that the user has declared alike.
        looks: For each, the numbers of seeds that successive commands have brought it to.
        defaults: For each, what a run has for a setting that was added after it was made.
    """

    path: Path
    plan: Plan
    threads: int
    full_epochs: dict[str, int | None]
    accepted_code: list[str] = field(default_factory=list)
    looks: dict[str, list[int]] = field(default_factory=dict)
    defaults: dict[str, Settings] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Study":
        file = path / "study.json"
        if not file.is_file():
            raise InputError(f"{path} is not a study's folder: it has no study.json")
        saved = _read_json(file)
        check_format(file, saved["format"], STUDY_FORMAT)
        cells = [Cell(**cell) for cell in saved["plan"]["cells"]]
        plan = Plan(
            **saved["plan"] | {"cells": cells, "flags": read_flags(saved["plan"]["flags"])[0]}
        )
        return cls(path, plan, **{k: saved[k] for k in saved.keys() - {"format", "plan"}})

    @classmethod
    def earlier(cls, path: Path) -> "Study | None":
        """The study that is in this folder, or None if the folder is free."""
        if (path / "study.json").exists():
            return cls.read(path)
        if path.is_file() or has_contents(path):
            raise InputError(f"{path} is in use and is not a study's folder. Choose another --out.")
        return None

    def settings_of(self, run: Run) -> Settings:
        """The flattened config of a run, which is empty until it has started."""
        if not run.folder.config.exists():
            return {}
        return self.defaults.get(run.cell.series, {}) | flatten(read_config(run.folder.config))

    def write(self) -> None:
        content: Any = {"format": STUDY_FORMAT} | asdict(self)
        del content["path"]
        content["plan"]["flags"] = as_flags(self.plan.flags)
        write_json(self.path / "study.json", content)


def runs_of(plan: Plan, path: Path) -> list[Run]:
    return [Run(cell, seed, path) for cell in plan.cells for seed in cell.seeds]


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Hold a study's folder against a second command. A refused study leaves no folder."""
    is_new = Study.earlier(path) is None and not path.exists()
    with locked(path, "study") as lock:
        try:
            yield
        finally:
            if is_new and list(path.iterdir()) == [lock]:
                lock.unlink()
                path.rmdir()


def differences(
    before: Settings, after: Settings, has_fingerprints: bool = True
) -> dict[str, tuple[Any, Any]]:
    """The settings that make two runs unlike, the seed aside."""
    # Without fingerprints, only its place tells a data set, unless it is a public one.
    by_place = not has_fingerprints and after.get("data.class_path") not in _PUBLIC
    return {
        key: (before.get(key), after.get(key))
        for key in before | after
        if before.get(key) != after.get(key)
        and (not key.startswith(_IRRELEVANT) or (by_place and key == "data.root"))
    }


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
