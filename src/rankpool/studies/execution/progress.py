"""A line for each run that ends, under a bar when the output is a terminal."""

import time
from collections.abc import Iterable, Mapping

from rich.progress import BarColumn, Progress, TextColumn

from rankpool.run_folder import RunFolder
from rankpool.studies.folder import Run


class StudyProgress:
    """Estimates the time left from the epochs that this command has trained so far."""

    def __init__(self, epochs: Mapping[RunFolder, range]) -> None:
        self.count, self.ended, self.trained = len(epochs), 0, 0
        self.before = {folder: left.start for folder, left in epochs.items()}
        self.to_do = {folder: max(1, len(left)) for folder, left in epochs.items()}
        self.started = self.shown = time.monotonic()
        self.bar = Progress(BarColumn(), TextColumn("{task.description}"), transient=True)
        self.task = self.bar.add_task(self._state(0), total=1)

    def __enter__(self) -> "StudyProgress":
        if self.bar.console.is_terminal:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar.console.is_terminal:
            self.bar.stop()

    def update(self, running: Iterable[Run]) -> None:
        if self.bar.console.is_terminal and time.monotonic() - self.shown > 1:
            self.shown = time.monotonic()
            partial = sum(map(self._new_epochs, running))
            share = (self.trained + partial) / (self.trained + sum(self.to_do.values()))
            self.bar.update(self.task, completed=share, description=self._state(partial))

    def finish(self, run: Run, running: Iterable[Run]) -> None:
        self.ended += 1
        self.trained += self._new_epochs(run)
        del self.to_do[run.folder]
        state = self._state(sum(map(self._new_epochs, running)))
        print(f"[{state}] {run.label}: {_outcome(run)}", flush=True)

    def summary(self) -> str:
        seconds = time.monotonic() - self.started
        return (
            f"{self.trained} epochs in {_duration(seconds)}: "
            f"{seconds / max(1, self.trained):.3g} s per epoch over all runs, with their overheads."
        )

    def _new_epochs(self, run: Run) -> int:
        return max(0, run.folder.epochs_done() - self.before[run.folder])

    def _state(self, partial: int) -> str:
        done, left = self.trained + partial, sum(self.to_do.values()) - partial
        text = f"{self.ended}/{self.count}"
        if done and left > 0:
            text += f", about {_duration((time.monotonic() - self.started) * left / done)} left"
        return text


def _outcome(run: Run) -> str:
    if run.status() != "finished":
        return f"{run.status()}. {run.error()}"
    scores = run.folder.read_result().get("val")
    return f"validation accuracy {scores['accuracy']:.2%}" if scores else "finished"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
