"""Recording what each pooling layer learns, epoch by epoch."""

from typing import Any

import wandb
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from torch import nn

from rankpool.pooling import learned_values, named_pools

# A global layer can have thousands of ranks. Loggers get this many, evenly spread.
MOST_LINES = 16

# Layer, then parameter (such as "weights" or "beta"), then its values at each recording.
History = dict[str, dict[str, list[list[float]]]]


def shown_ranks(count: int) -> range:
    return range(0, count, -(-count // MOST_LINES))


class WeightTrajectories(Callback):
    """Records AWP's rank weights, and other methods' learned values, after every epoch.

    Values kept per channel are averaged over the channels. Epoch -1 is the start.
    """

    def __init__(self) -> None:
        self.history: History = {}

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.history:
            self.record(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.record(pl_module)
        latest = {
            f"{layer}/{parameter}/{rank + 1}": values[-1][rank]
            for layer, parameters in self.history.items()
            for parameter, values in parameters.items()
            for rank in shown_ranks(len(values[-1]))
        }
        pl_module.log_dict({f"rank_weights/{key}": value for key, value in latest.items()})

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger) and trainer.is_global_zero and self.history:
                logger.experiment.log(self._charts())

    def record(self, model: nn.Module) -> None:
        for layer, pool in named_pools(getattr(model, "network", model)).items():
            for parameter, values in learned_values(pool).items():
                values = values.float().flatten(0, -2).mean(0) if values.ndim > 1 else values
                series = self.history.setdefault(layer, {}).setdefault(parameter, [])
                series.append(values.flatten().tolist())

    def _charts(self) -> dict[str, Any]:
        charts = {}
        for layer, parameters in self.history.items():
            for parameter, values in parameters.items():
                ranks = shown_ranks(len(values[0]))
                charts[f"trajectories/{layer}/{parameter}"] = wandb.plot.line_series(
                    xs=list(range(len(values))),
                    ys=[[row[rank] for row in values] for rank in ranks],
                    keys=[f"{parameter} {rank + 1}" for rank in ranks],
                    title=f"{layer}: {parameter}",
                    xname="epochs trained",
                )
        return charts

    def rows(self) -> list[tuple[int, str, str, int, float]]:
        """(epoch, layer, parameter, rank, value) in order of epoch. Rank 1 is the largest cell."""
        rows = [
            (epoch, layer, parameter, rank, value)
            for layer, parameters in self.history.items()
            for parameter, series in parameters.items()
            for epoch, values in enumerate(series, -1)
            for rank, value in enumerate(values, 1)
        ]
        return sorted(rows, key=lambda row: row[0])
