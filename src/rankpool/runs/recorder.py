"""Writing a run's checkpoints and tables as each epoch ends."""

import math
import time
from typing import Any

import numpy as np
import pandas as pd
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, StochasticWeightAveraging

from rankpool.callbacks import PretrainThenFinetune, WeightTrajectories
from rankpool.errors import DivergedError
from rankpool.files import write_frame
from rankpool.run_folder import RunFolder
from rankpool.runs.tracking import wandb_run
from rankpool.runs.trainer import EpochProgress, SafeCheckpointIO

Row = dict[str, float]


class RunRecorder(Checkpoint):
    """Keeps `last.ckpt`, `best.ckpt`, `pretrained.ckpt` and the CSV files.

    The tables' rows are part of each checkpoint, and the files are rewritten from them. So a
    resumed run has no gap or repeat, wherever it was stopped.

    Attributes:
        best: The scores of the fine-tuning's most accurate validation; the lower loss wins a tie.
        seconds: The time of each epoch's training steps.
        written: The checkpoints that this process has saved.
    """

    def __init__(
        self, folder: RunFolder, finetune: PretrainThenFinetune, trajectories: WeightTrajectories
    ) -> None:
        self.folder, self.finetune, self.trajectories = folder, finetune, trajectories
        self.rows: list[Row] = []
        self.best: Row | None = None
        self.seconds: list[float] = []
        self.wandb_step = 0
        self.written: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("rows", "best", "seconds", "wandb_step")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in self.state_dict():
            setattr(self, name, state_dict[name])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.strategy.broadcast(self.folder.checkpoint("best").exists()):
            self.best = None  # it belongs to the run that --ckpt_path came from
        if (run := wandb_run(trainer)) and run.step < self.wandb_step:
            # Offline, W&B would count from 0 again, and a sync would drop the repeated steps.
            run.log({}, step=self.wandb_step, commit=False)
        self.on_train_epoch_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started, self._validated, self._is_fresh = time.perf_counter(), False, False

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        loss = outputs and outputs.get("loss")
        if getattr(loss, "is_cpu", False) and trainer.world_size == 1:  # nothing waits for a look
            _require_finite(trainer, float(loss))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated, self._is_fresh = True, trainer.is_last_batch
            if not trainer.is_last_batch:  # or it waits for the epoch's end, to be resumable
                self._keep_if_best(trainer, self._row(trainer, validated=True))
            self._started += time.perf_counter() - self._paused

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seconds.append(time.perf_counter() - self._started)
        self.rows.append(self._row(trainer, self._validated))
        if run := wandb_run(trainer):
            self.wandb_step = run.step + 1  # the epoch's own row is still to come
        if trainer.current_epoch + 1 == self.finetune.start_epoch:
            self._save(trainer, "pretrained")
        self._keep_if_best(trainer, self._row(trainer, self._is_fresh))
        self._save(trainer, "last")  # once it exists, nothing of its epoch is missing
        if trainer.is_global_zero:
            self.write_tables()
        if isinstance(trainer.progress_bar_callback, EpochProgress):
            trainer.progress_bar_callback.report(trainer, self.rows[-1])

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for averaging in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(averaging, StochasticWeightAveraging) and (
                trainer.current_epoch > averaging.swa_end or trainer.max_epochs == -1
            ):  # it has just put its average in the network's place
                self.best = self.rows[-1]
                self._save(trainer, "best")

    def write_tables(self) -> None:
        write_frame(self.folder.metrics, pd.DataFrame(self.rows))
        write_frame(self.folder.rank_weights, self.trajectories.table())

    def _row(self, trainer: Trainer, validated: bool) -> Row:
        # Lightning keeps the last validation's figures, however old they are.
        left_out = ("rank_weights/",) if validated else ("rank_weights/", "val/", "val_")
        metrics = {
            name: float(str(np.float32(float(value))))  # all that float32 holds
            for name, value in sorted(trainer.callback_metrics.items())
            if not name.startswith(left_out)
        }
        usual = ("train/loss", "train/acc", "val/loss", "val/acc")
        first = {name: metrics[name] for name in usual if name in metrics}
        _require_finite(trainer, sum(first.values()))
        return {"epoch": trainer.current_epoch} | first | metrics

    def _keep_if_best(self, trainer: Trainer, row: Row) -> None:
        is_best = self.best is None or _merit(row) >= _merit(self.best)
        if is_best and not self.finetune.is_pretraining(trainer.current_epoch):
            self.best = row
            self._save(trainer, "best")

    def _save(self, trainer: Trainer, name: str) -> None:
        background = isinstance(trainer.strategy.checkpoint_io, SafeCheckpointIO) or None
        trainer.save_checkpoint(self.folder.checkpoint(name), False, storage_options=background)
        self.written.add(name)


def _merit(row: Row) -> tuple[float, float]:
    """Weights that were not validated rank below all that were."""
    return row.get("val/acc", -1.0), -row.get("val/loss", 0.0)


def _require_finite(trainer: Trainer, loss: float) -> None:
    if not math.isfinite(loss):
        raise DivergedError(
            f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} in epoch "
            f"{trainer.current_epoch}, by step {trainer.global_step}. Lower --optimizer.lr or "
            "--model.pool_lr, or set --trainer.gradient_clip_val."
        )
