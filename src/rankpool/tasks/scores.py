"""Accuracy and loss over a split, summed across devices."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import SumMetric
from torchmetrics.classification import MulticlassAccuracy

Z_95 = 1.959964


def total() -> SumMetric:
    """A sum that keeps a NaN, and does not wait for the device to look for one."""
    metric = SumMetric(nan_strategy="disable")
    metric.set_dtype(torch.float32)  # under bf16-true the default type could not count past 256
    return metric


class Scores(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        # The default average is over classes, which is not the share of correct answers.
        self.accuracy = MulticlassAccuracy(classes, average="micro", validate_args=False)
        self.loss = total()
        self.count = total()

    def update(self, summed_loss: Tensor, predicted: Tensor, labels: Tensor) -> None:
        self.accuracy.update(predicted, labels)
        self.loss.update(summed_loss)
        self.count.update(torch.full((), labels.numel(), device=labels.device))

    def compute(self) -> dict[str, Any]:
        count = int(self.count.compute())
        correct = round(float(self.accuracy.compute()) * count)  # undoes float32's rounding
        loss = float(self.loss.compute()) / count
        return {"accuracy": correct / count, "loss": loss, "count": count}


class EpisodeInterval(nn.Module):
    """The 95% interval of few-shot accuracy. Episodes are independent; their queries are not."""

    def __init__(self, n_query: int) -> None:
        super().__init__()
        self.n_query = n_query
        self.episodes, self.correct, self.squares = total(), total(), total()

    def update(self, hits: Tensor) -> None:
        correct = hits.sum(1)
        self.episodes.update(torch.ones_like(correct))
        self.correct.update(correct)
        self.squares.update(correct**2)

    def compute(self) -> dict[str, Any]:
        count, correct, squares = (
            float(metric.compute()) for metric in (self.episodes, self.correct, self.squares)
        )
        variance = max(0.0, squares - correct**2 / count) / max(1.0, count - 1)
        half_width = Z_95 * math.sqrt(variance / count) / self.n_query
        return {"episodes": int(count), "accuracy_ci95": half_width}
