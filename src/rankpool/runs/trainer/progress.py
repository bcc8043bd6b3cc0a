"""A line for each epoch, under a bar when the output is a terminal."""

import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.progress import Progress, TaskID

from rankpool.devices import describe_device


class EpochProgress(ProgressBar):
    """Unlike Lightning's bars, it reads no tensor during an epoch, so a GPU never waits for it."""

    _enabled = True
    _bar: Progress | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._enabled:
            count = f"{trainer.world_size} x " * (trainer.world_size > 1)
            print(
                f"Training on {count}{describe_device(pl_module.device)}, in {trainer.precision}."
            )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.perf_counter()
        bar = Progress(transient=True, refresh_per_second=2)
        if self._enabled and bar.console.is_terminal:
            bar.add_task(f"epoch {trainer.current_epoch}", total=self.total_train_batches)
            bar.start()
            self._bar = bar

    def on_train_batch_end(self, *_: Any) -> None:
        if self._bar:
            self._bar.advance(TaskID(0))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def on_exception(self, *_: Any) -> None:
        self.close()

    def report(self, trainer: Trainer, row: dict[str, float]) -> None:
        """Print a finished epoch's row of metrics."""
        self.close()
        if not self._enabled:
            return
        parts = [f"epoch {int(row['epoch']):>{len(str(trainer.max_epochs))}}"]
        for stage in ("train", "val"):
            if (loss := row.get(f"{stage}/loss")) is not None:
                accuracy = f" acc {row[f'{stage}/acc']:7.2%}" if f"{stage}/acc" in row else ""
                parts.append(f"{stage} loss {loss:.4f}{accuracy}")
        parts.append(f"{time.perf_counter() - self._started:.1f} s")
        if row.get("phase") == 0:
            parts.append("pretraining")
        print("   ".join(parts), flush=True)
