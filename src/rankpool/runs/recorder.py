"""Writing a run's checkpoints and tables as each epoch ends."""

import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from rankpool.callbacks import PretrainThenFinetune, WeightTrajectories
from rankpool.callbacks.progress import EpochProgress
from rankpool.files import write_records, write_table
from rankpool.runs.folder import RunFolder
from rankpool.runs.tracking import wandb_run


class RunRecorder(Checkpoint):
    """Keeps `last.ckpt`, `best.ckpt`, `pretrained.ckpt` and the CSV files.

    The tables' rows are part of each checkpoint, and the files are rewritten from them. So a
    resumed run has no gap or repeat, wherever it was stopped.

    Attributes:
        best: The row of the fine-tuning epoch with the highest validation accuracy; the lower
            loss wins a tie.
        seconds: The time of each epoch's training steps.
    """

    def __init__(
        self, folder: RunFolder, finetune: PretrainThenFinetune, trajectories: WeightTrajectories
    ) -> None:
        self.folder = folder
        self.finetune = finetune
        self.trajectories = trajectories
        self.rows: list[dict[str, float]] = []
        self.best: dict[str, float] | None = None
        self.seconds: list[float] = []
        self.wandb_step = 0
        self._validated_at = -1
        self._started = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("rows", "best", "seconds", "wandb_step")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.strategy.broadcast(self.folder.checkpoint("best").exists()):
            self.best = None  # it belongs to the run that --ckpt_path came from
        if self.finetune.start_epoch == 0 and self.finetune.weights_from and not self.rows:
            self._save(trainer, "pretrained")
        if (run := wandb_run(trainer)) and run.step < self.wandb_step:
            # Offline, W&B would count from 0 again, and a sync would drop the repeated steps.
            run.log({}, step=self.wandb_step, commit=False)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.perf_counter()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated_at = trainer.global_step
            self._started += time.perf_counter() - self._paused

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        epoch = trainer.current_epoch
        self.seconds.append(time.perf_counter() - self._started)
        row = self._row(trainer)
        self.rows.append(row)
        if run := wandb_run(trainer):
            self.wandb_step = run.step + 1  # the epoch's own row is still to come
        # `last` is written last: once it exists, nothing of its epoch is missing.
        if self.finetune.is_pretraining(epoch):
            if epoch + 1 == self.finetune.start_epoch:
                self._save(trainer, "pretrained")
        elif self.best is None or _merit(row) >= _merit(self.best):
            self.best = row
            self._save(trainer, "best")
        self._save(trainer, "last")
        if trainer.is_global_zero:
            self.write_tables()
        if isinstance(trainer.progress_bar_callback, EpochProgress):
            trainer.progress_bar_callback.report(trainer, row)

    def write_tables(self) -> None:
        write_records(self.folder.path / "metrics.csv", self.rows)
        header = ("epoch", "layer", "parameter", "rank", "value")
        write_table(self.folder.path / "rank_weights.csv", [header, *self.trajectories.rows()])

    def _row(self, trainer: Trainer) -> dict[str, float]:
        # Lightning keeps the last validation's figures, which may be of other weights.
        validated = self._validated_at == trainer.global_step
        left_out = ("rank_weights/",) if validated else ("rank_weights/", "val/")
        metrics = {
            name: float(f"{float(value):.7g}")  # all that float32 holds
            for name, value in sorted(trainer.callback_metrics.items())
            if not name.startswith(left_out)
        }
        usual = ("train/loss", "train/acc", "val/loss", "val/acc")
        first = {name: metrics[name] for name in usual if name in metrics}
        return {"epoch": trainer.current_epoch} | first | metrics

    def _save(self, trainer: Trainer, name: str) -> None:
        trainer.save_checkpoint(self.folder.checkpoint(name), weights_only=False)


def _merit(row: dict[str, float]) -> tuple[float, float]:
    """An epoch without validation ranks below every validated one."""
    return row.get("val/acc", -1.0), -row.get("val/loss", 0.0)
