"""Recording what each pooling layer learns, epoch by epoch."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import PIL.Image
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning_utilities.core.apply_func import apply_to_collection
from matplotlib import style
from matplotlib.figure import Figure
from torch import nn

from rankpool import plotting
from rankpool.errors import InputError
from rankpool.plotting import STYLE, shown_ranks
from rankpool.pooling import learned_values, named_pools
from rankpool.pooling.awp import awp_layers
from rankpool.tasks import Task


class WeightTrajectories(Callback):
    """Records and logs AWP's rank weights, and other methods' learned values, after every epoch.

    Attributes:
        history: By layer, then parameter (such as "weights" or "beta"), a row of values for each
            recording. The first is of `first_epoch`, which is -1 for the start of training. A
            table of values, such as weights per channel, is averaged over its rows.
        latest: Likewise the whole values, of the last recording. Checkpoints need not hold them.
        switch: The epochs that were spent pretraining, if any.
    """

    def __init__(self) -> None:
        self.history: dict[str, dict[str, np.ndarray]] = {}
        self.latest: dict[str, dict[str, np.ndarray]] = {}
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
                try:
                    charts = self._wandb_lines() | self._wandb_pictures()
                except Exception as error:  # the run has yet to be scored
                    warnings.warn(f"W&B gets no charts of the pooling: {error!r}", stacklevel=1)
                else:
                    logger.experiment.log(charts)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._read(pl_module)  # a resumed run may have had no epoch left

    def record(self, model: nn.Module, epoch: int) -> None:
        """An epoch that ends twice, as one does when Lightning resumes in it, counts once."""
        self._read(model)
        for layer, parameters in self.latest.items():
            for parameter, values in parameters.items():
                row = torch.atleast_2d(torch.from_numpy(values)).flatten(0, -2).mean(0).numpy()
                own, count = self.history.setdefault(layer, {}), epoch - self.first_epoch
                if parameter not in own:  # a resumed run's checkpoint may not have recorded it
                    own[parameter] = np.full((count, len(row)), np.nan, row.dtype)
                own[parameter] = np.concatenate([own[parameter][:count], row[None]])

    def _read(self, model: nn.Module) -> None:
        self.latest = {
            layer: {name: own.float().cpu().numpy() for name, own in learned_values(pool).items()}
            for layer, pool in named_pools(
                model.network if isinstance(model, Task) else model
            ).items()
        }

    def _wandb_lines(self) -> dict[str, Any]:
        from wandb.plot import line_series

        charts = {}
        for name, series in self._shown().items():
            (recorded,) = np.isfinite(series[1]).nonzero()
            charts[f"trajectories/{name}"] = line_series(
                (self.first_epoch + 1 + recorded).tolist(),
                [line[recorded].tolist() for line in series.values()],
                [*map(str, series)],
                name,
                "epochs trained",
            )
        return charts

    def _wandb_pictures(self) -> dict[str, Any]:
        from wandb import Image

        pictures = {}
        for layer, parameters in self.latest.items():
            for parameter, values in parameters.items():
                if plotting.outgrows_lines(values):
                    with style.context(["default", STYLE]):
                        figure, (axes,) = plotting.panels(1, 2.4)
                        plotting.draw_values(axes, parameter, [values])
                        figure.savefig(png := io.BytesIO(), dpi=150)
                    pictures[f"channels/{layer}/{parameter}"] = Image(PIL.Image.open(png))
        return pictures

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
        """Draw each layer's course and its channels, and save the figure if a path is given."""
        if not self.history:
            raise InputError("Nothing was recorded: no pooling layer that learns has been trained.")
        with style.context(["default", STYLE]):
            learning = plotting.Learning(self.table(), self.switch, [self.latest])
            figure = plotting.trajectory_figure({"": learning})
            if path is not None:
                plotting.save(figure, Path(path))
        return figure
