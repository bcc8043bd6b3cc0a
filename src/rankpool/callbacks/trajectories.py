"""Recording what each pooling layer learns, epoch by epoch."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning_utilities.core.apply_func import apply_to_collection
from matplotlib import style
from matplotlib.figure import Figure
from torch import nn

from rankpool.errors import InputError
from rankpool.files import replacing
from rankpool.plotting import STYLE, shown_ranks, trajectory_figure
from rankpool.pooling import learned_values, named_pools
from rankpool.pooling.awp import awp_layers
from rankpool.tasks import Task


class WeightTrajectories(Callback):
    """Records and logs AWP's rank weights, and other methods' learned values, after every epoch.

    Values kept per channel are averaged over the channels.

    Attributes:
        history: By layer, then parameter (such as "weights" or "beta"), a row of values for each
            recording. The first is of `first_epoch`, which is -1 for the start of training.
        switch: The epochs that were spent pretraining, if any.
    """

    def __init__(self) -> None:
        self.history: dict[str, dict[str, np.ndarray]] = {}
        self.first_epoch = -1
        self.switch: int | None = None

    def state_dict(self) -> dict[str, Any]:
        history = apply_to_collection(self.history, np.ndarray, torch.from_numpy)
        return {"history": history, "first_epoch": self.first_epoch, "switch": self.switch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = {
            layer: {name: torch.as_tensor(rows).numpy() for name, rows in parameters.items()}
            for layer, parameters in state_dict["history"].items()
        }
        self.switch = state_dict.get("switch")
        self.first_epoch = state_dict.get("first_epoch", -1)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.history or trainer.global_step == 0:
            self.history, self.first_epoch = {}, trainer.current_epoch - 1
            self.record(pl_module, self.first_epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.record(pl_module, trainer.current_epoch)
        if any(layer.pretraining for layer in awp_layers(pl_module)):
            self.switch = trainer.current_epoch + 1
        for name, series in self._shown().items():
            pl_module.log_dict(
                {f"rank_weights/{name}/{r}": float(line[-1]) for r, line in series.items()}
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger) and trainer.is_global_zero and self.history:
                from wandb.plot import line_series

                charts = {}
                for name, series in self._shown().items():
                    epochs = [self.first_epoch + 1 + index for index in range(len(series[1]))]
                    charts[f"trajectories/{name}"] = line_series(
                        epochs,
                        [line.tolist() for line in series.values()],
                        [*map(str, series)],
                        name,
                        "epochs trained",
                    )
                logger.experiment.log(charts)

    def record(self, model: nn.Module, epoch: int) -> None:
        """An epoch that ends twice, as one does when Lightning resumes in it, counts once."""
        for layer, pool in named_pools(model.network if isinstance(model, Task) else model).items():
            for parameter, values in learned_values(pool).items():
                values = values.float().flatten(0, -2).mean(0) if values.ndim > 1 else values
                own, row = self.history.setdefault(layer, {}), values.float().cpu().reshape(1, -1)
                earlier = own.get(parameter, row[:0].numpy())[: epoch - self.first_epoch]
                own[parameter] = np.concatenate([earlier, row.numpy()])

    def _shown(self) -> dict[str, dict[int, np.ndarray]]:
        return {
            f"{layer}/{parameter}": {rank: rows[:, rank - 1] for rank in shown_ranks(rows.shape[1])}
            for layer, parameters in self.history.items()
            for parameter, rows in parameters.items()
        }

    def table(self, since: int = -1) -> pd.DataFrame:
        """A row for each epoch from `since`, layer, parameter and rank. Rank 1 is the largest."""
        since = max(since, self.first_epoch)
        rows = [
            (epoch, layer, parameter, rank, value)
            for layer, parameters in self.history.items()
            for parameter, series in parameters.items()
            for epoch, values in enumerate(series[since - self.first_epoch :].tolist(), since)
            for rank, value in enumerate(values, 1)
        ]
        rows.sort(key=lambda row: row[0])
        return pd.DataFrame(rows, columns=["epoch", "layer", "parameter", "rank", "value"])

    def plot(self, path: str | Path | None = None) -> Figure:
        """Draw a panel for each layer, and save the figure if a path is given."""
        if not self.history:
            raise InputError("Nothing was recorded: no pooling layer that learns has been trained.")
        with style.context(["default", STYLE]):
            figure = trajectory_figure({"": (self.table(), self.switch)})
            if path is not None:
                with replacing(Path(path)) as file:
                    figure.savefig(file, format=Path(path).suffix[1:] or "png", dpi=150)
        return figure
