"""What changes with the step: the learning rate, and the moving average of the weights."""

import math
from typing import Any

import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import get_ema_multi_avg_fn

from rankpool.checks import check_count, check_number


class WarmupCosine(LRScheduler):
    """Each rate rises in a straight line, then falls to 0 along half a cosine, batch by batch.

    Args:
        warmup: The share of the steps that rise.
        total_steps: By default a task gives its trainer's.
    """

    def __init__(
        self, optimizer: Optimizer, warmup: float = 0.05, total_steps: int | None = None
    ) -> None:
        self.total_steps = check_count("total_steps", total_steps)
        self.rising = round(check_number("warmup", warmup, 0, 1) * self.total_steps)
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        if self.last_epoch < self.rising:
            share = (self.last_epoch + 1) / self.rising
        else:
            fallen = (self.last_epoch - self.rising) / max(1, self.total_steps - self.rising)
            share = (1 + math.cos(math.pi * min(1, fallen))) / 2
        return [share * rate for rate in self.base_lrs]


class MovingAverage(WeightAveraging):
    """Its decay rises to the one given, so that a short run does not keep its first weights."""

    def __init__(self, decay: float, device: torch.device) -> None:
        super().__init__(device, multi_avg_fn=self._update)
        self.decay = decay

    def _update(self, averages: list[Tensor], weights: list[Tensor], count: Tensor) -> None:
        decay = min(self.decay, 1 - 9 / (10 + int(count)))
        get_ema_multi_avg_fn(decay)(averages, weights, count)
