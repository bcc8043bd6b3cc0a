"""Writing a run's checkpoints and tables as each epoch ends."""

import json
import math
import time
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, StochasticWeightAveraging

from rankpool.callbacks import PretrainThenFinetune, WeightTrajectories
from rankpool.errors import DivergedError
from rankpool.files import write_frame
from rankpool.run_folder import RunFolder
from rankpool.runs.tracking import wandb_run
from rankpool.runs.trainer import EpochProgress, SafeCheckpointIO
from rankpool.tasks.scores import LOGGED

Row = dict[str, float]


class RunRecorder(Checkpoint):
    """Keeps `last.ckpt`, `best.ckpt`, `pretrained.ckpt` and the CSV files.

    The tables' rows are part of each checkpoint, and a resumed run rewrites the files from them. So
    it has no gap or repeat, wherever it was stopped.

    Attributes:
        best: The fine-tuning's best validation by `select_by`. The lower loss wins a tie.
        seconds: The time of each epoch's training steps.
        written: The checkpoints that this process has saved.
    """

    def __init__(
        self,
        folder: RunFolder,
        finetune: PretrainThenFinetune,
        trajectories: WeightTrajectories,
        select_by: str,
    ) -> None:
        self.metric = f"val/{LOGGED[select_by]}"
        self.folder, self.finetune, self.trajectories = folder, finetune, trajectories
        self.rows: list[Row] = []
        self.best: Row | None = None
        self.seconds: list[float] = []
        self.wandb_step = 0
        self.written: set[str] = set()
        self._lines = ""  # the rows as JSON, which costs next to nothing to save again
        self._columns: list[str] = []  # of the metrics file, once this process has written it

    def state_dict(self) -> dict[str, Any]:
        history = {"rows": self._lines, "seconds": torch.from_numpy(np.array(self.seconds))}
        return history | {"best": self.best, "wandb_step": self.wandb_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.wandb_step = state_dict["best"], state_dict["wandb_step"]
        self.rows, self.seconds = saved_rows(state_dict), list(map(float, state_dict["seconds"]))
        self._lines = "".join(json.dumps(row) + "\n" for row in self.rows)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.strategy.broadcast(self.folder.checkpoint("best").exists()):
            self.best = None  # it belongs to the run that --ckpt_path came from
        if (run := wandb_run(trainer)) and run.step < self.wandb_step:
            # Offline, W&B would count from 0 again, and a sync would drop the repeated steps.
            run.log({}, step=self.wandb_step, commit=False)
        self.on_train_epoch_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started, self._validated, self._is_fresh = _now(pl_module), False, False

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        loss = outputs and outputs.get("loss")
        if getattr(loss, "is_cpu", False) and trainer.world_size == 1:  # nothing waits for a look
            _require_finite(trainer, float(loss))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused = _now(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._validated, self._is_fresh = True, trainer.is_last_batch
            if not trainer.is_last_batch:  # or it waits for the epoch's end, to be resumable
                self._keep_if_best(trainer, self._row(trainer, validated=True))
            self._started += _now(pl_module) - self._paused

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seconds.append(_now(pl_module) - self._started)
        self.rows.append(row := self._row(trainer, self._validated))
        self._lines += json.dumps(row) + "\n"
        if run := wandb_run(trainer):
            self.wandb_step = run.step + 1  # the epoch's own row is still to come
        if trainer.current_epoch + 1 == self.finetune.start_epoch:
            self._save(trainer, "pretrained")
        self._keep_if_best(trainer, self._row(trainer, self._is_fresh))
        self._save(trainer, "last")  # once it exists, nothing of its epoch is missing
        if trainer.is_global_zero and row.keys() <= set(self._columns):
            write_frame(
                self.folder.metrics, pd.DataFrame([row], columns=self._columns), append=True
            )
            write_frame(
                self.folder.rank_weights,
                self.trajectories.table(trainer.current_epoch),
                append=True,
            )
        elif trainer.is_global_zero:
            self.write_tables()
        if isinstance(trainer.progress_bar_callback, EpochProgress):
            trainer.progress_bar_callback.report(trainer, row)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for averaging in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(averaging, StochasticWeightAveraging) and (
                trainer.current_epoch > averaging.swa_end or trainer.max_epochs == -1
            ):  # it has just put its average in the network's place
                self.best = self.rows[-1]
                self._save(trainer, "best")

    def write_tables(self) -> None:
        write_frame(self.folder.metrics, table := pd.DataFrame(self.rows))
        self._columns = list(table.columns)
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
        is_best = self.best is None or self._merit(row) >= self._merit(self.best)
        if is_best and not self.finetune.is_pretraining(trainer.current_epoch):
            self.best = row
            self._save(trainer, "best")

    def _merit(self, row: Row) -> tuple[float, float]:
        """Weights that were not validated rank below all that were."""
        loss = row.get("val/loss", math.inf)
        return -loss if self.metric == "val/loss" else row.get(self.metric, -1.0), -loss

    def _save(self, trainer: Trainer, name: str) -> None:
        background = isinstance(trainer.strategy.checkpoint_io, SafeCheckpointIO) or None
        trainer.save_checkpoint(self.folder.checkpoint(name), False, storage_options=background)
        self.written.add(name)


def _now(task: LightningModule) -> float:
    """The time at which the device has done what was queued."""
    if task.device.type != "cpu" and torch.accelerator.is_available():
        torch.accelerator.synchronize(task.device)
    return time.perf_counter()


def saved_rows(state: dict[str, Any]) -> list[Row]:
    rows = state["rows"]  # a list in format 1
    return rows if isinstance(rows, list) else list(map(json.loads, rows.splitlines()))


def _require_finite(trainer: Trainer, loss: float) -> None:
    if not math.isfinite(loss):
        raise DivergedError(
            f"The loss became {'NaN' if math.isnan(loss) else 'infinite'} in epoch "
            f"{trainer.current_epoch}, by step {trainer.global_step}. Lower --optimizer.lr or "
            "--model.pool_lr, or set --trainer.gradient_clip_val."
        )
