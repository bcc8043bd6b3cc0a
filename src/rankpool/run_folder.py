"""Where a run keeps its files."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from rankpool.checks import check_format
from rankpool.errors import InputError
from rankpool.files import write_text

RESULT_FORMAT = 2
# A classification test is repeated on images that are moved by this many pixels.
SHIFTS = (1, 2)


def timestamp() -> str:
    """A folder name that sorts by time, and differs between runs that start together."""
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"


def has_contents(folder: Path) -> bool:
    """Hidden files, such as the lock, do not count."""
    return any(not item.name.startswith(".") for item in folder.glob("*"))


@contextmanager
def locked(folder: Path, user: str) -> Iterator[Path]:
    """Make a folder, hold it against other processes, and yield its lock file."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = folder / ".lock"
    try:
        held = FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise InputError(f"{folder} is in use by a {user} that is still going") from None
    with held:
        yield lock


def _file(name: str) -> Any:
    return property(lambda folder: folder.path / name)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    config, result, failure = map(_file, ("config.yaml", "result.json", "failure.json"))
    metrics, rank_weights, picture = map(
        _file, ("metrics.csv", "rank_weights.csv", "rank_weights.png")
    )
    identity, job, confusions = map(_file, ("made_from.json", ".slurm_job", "confusions.csv"))
    lightning = _file("lightning")
    class_accuracy, confusion = map(_file, ("class_accuracy.csv", "confusion_matrix.csv"))

    @classmethod
    def new(cls, run_dir: str | None, experiment: str) -> "RunFolder":
        return cls(Path(run_dir).expanduser() if run_dir else Path("runs", experiment, timestamp()))

    @classmethod
    def existing(cls, path: str | Path) -> "RunFolder":
        folder = cls(Path(path).expanduser())
        if not folder.config.is_file():
            raise InputError(f"{folder.path} is not a run folder: it has no config.yaml")
        return folder

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.ckpt"

    @classmethod
    def checkpoint_at(cls, path: str | Path, default: str = "best") -> Path:
        """A checkpoint file, or a run folder's `default` one."""
        path = Path(path).expanduser()
        return cls(path).checkpoint(default) if path.is_dir() else path

    @property
    def has_trained(self) -> bool:
        return any(file.exists() for file in (self.checkpoint("last"), self.metrics, self.result))

    def epochs_done(self) -> int:
        return self.metrics.read_bytes().count(b"\n") - 1 if self.metrics.exists() else 0

    def read_result(self) -> dict[str, Any]:
        if not self.result.exists():
            raise InputError(f"{self.path} has not finished: it has no {self.result.name}")
        result = json.loads(self.result.read_text(encoding="utf-8"))
        check_format(self.result, result["format"], RESULT_FORMAT)
        return result

    def read_metrics(self) -> pd.DataFrame:
        return pd.read_csv(self.metrics)

    def read_rank_weights(self) -> pd.DataFrame:
        return pd.read_csv(self.rank_weights, dtype={"layer": str, "parameter": str})

    def wandb_id(self, preferred: str | None = None) -> str:
        """The W&B run's id, chosen on first use so that a resumed run continues under it."""
        path = self.path / "wandb" / "run_id"
        if not path.exists():
            write_text(path, preferred or secrets.token_hex(4))
        return path.read_text()

    @contextmanager
    def claimed(self, resuming: bool) -> Iterator[None]:
        """Hold the folder against other processes. A new run needs it to hold no training."""
        if not resuming:
            self._require_empty()
        with locked(self.path, "run"):
            if not resuming:
                self._require_empty()  # another run may have come and gone meanwhile
            leftovers = list(self.path.glob("**/.*.partial"))
            if not resuming:  # of a run that failed before its first epoch ended
                leftovers += [
                    *self.path.glob("checkpoints/*.ckpt"),
                    *self.path.glob("wandb/run_id"),
                ]
            for leftover in leftovers:
                leftover.unlink()
            yield

    def _require_empty(self) -> None:
        if self.path.is_file():
            raise InputError(f"The run folder {self.path} is a file. Choose another --run_dir.")
        is_ours = self.identity.exists() and self.config.exists()
        if has_contents(self.path) and (self.has_trained or not is_ours):
            resume = f", or continue it with --resume {self.path}" if self.config.exists() else ""
            raise InputError(
                f"The run folder {self.path} is already in use. Choose another --run_dir{resume}."
            )
