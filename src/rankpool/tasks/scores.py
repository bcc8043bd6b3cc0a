"""Scores of a split, from what was kept of each sample."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

Z_95 = 1.959964
MOST_MATRIX_CLASSES = 1000
_DIRECTIONS = ((0, 1), (1, 0), (0, -1), (-1, 0))
# The scores that are logged, each under a short name.
LOGGED = {"loss": "loss", "accuracy": "acc", "balanced_accuracy": "balanced_acc"}

# Tensors by name, with a row for each sample or episode.
Columns = dict[str, Tensor]


class Samples(Metric):
    """Keeps columns on the device, and joins them over the steps and the ranks.

    Adding up as the steps go would cost as much as a small network's step.
    """

    def __init__(self) -> None:
        super().__init__(compute_with_cache=False)
        self.count = 0

    def update(self, **columns: Tensor) -> None:
        for name, values in columns.items():
            if not hasattr(self, name):
                self.add_state(name, [], dist_reduce_fx="cat")
            getattr(self, name).append(values.detach())
        self.count += len(values)

    def compute(self) -> Columns:
        return {
            name: dim_zero_cat(parts) for name, parts in self.metric_state.items() if len(parts)
        }

    def reset(self) -> None:
        super().reset()
        self.count = 0


def main_labels(labels: Tensor) -> Tensor:
    """Each sample's label, (N,). That of a mixed image is its largest share's."""
    return labels.argmax(-1) if labels.is_floating_point() else labels.flatten()


def share(hits: Tensor) -> float:
    return int(hits.sum()) / hits.numel()


def accuracy_and_loss(samples: Columns) -> dict[str, Any]:
    hits, loss = samples["predicted"] == samples["labels"], samples["losses"].cpu().double().mean()
    return {"accuracy": share(hits), "loss": float(loss), "count": hits.numel()}


def episode_interval(hits: Tensor) -> dict[str, Any]:
    """The 95% interval from hits (E, n_query). Episodes are independent; their queries are not."""
    accuracies = torch.atleast_2d(hits).cpu().double().mean(1)
    deviation = float(accuracies.std()) if len(accuracies) > 1 else 0.0
    return {
        "episodes": len(accuracies),
        "accuracy_ci95": Z_95 * deviation / math.sqrt(len(accuracies)),
    }


def class_scores(
    predicted: Tensor, labels: Tensor, names: Sequence[str], tables: bool
) -> dict[str, Any]:
    """The mean accuracy of the classes that occur, and those of them that are never predicted.

    Args:
        tables: Add each class's accuracy, and (true, predicted, count) for each pair that occurs.
    """
    predicted, labels = predicted.flatten().cpu(), labels.flatten().cpu()
    count = max(len(names), 1 + int(labels.max()), 1 + int(predicted.max()))
    names = [*names, *map(str, range(len(names), count))]
    sizes, hits, given = (
        part.bincount(minlength=count).tolist()
        for part in (labels, labels[predicted == labels], predicted)
    )
    accuracies = [h / s for h, s in zip(hits, sizes, strict=True) if s]
    scores: dict[str, Any] = {
        "balanced_accuracy": math.fsum(accuracies) / len(accuracies),
        "never_predicted": [n for n, s, g in zip(names, sizes, given, strict=True) if s and not g],
    }
    if not tables:
        return scores
    cells = labels * count + predicted
    pairs = zip(*(part.tolist() for part in cells.unique(return_counts=True)), strict=True)
    scores |= {
        "class_accuracy": {
            n: h / s if s else None for n, h, s in zip(names, hits, sizes, strict=True)
        },
        "confusions": [(names[cell // count], names[cell % count], size) for cell, size in pairs],
    }
    if count <= MOST_MATRIX_CLASSES:  # true classes as rows
        scores["confusion_matrix"] = cells.bincount(minlength=count**2).view(count, -1).tolist()
    return scores


def shift(images: Tensor, places: Tensor, pixels: int) -> Tensor:
    """Move each image right, down, left or up, by its place in turn, and repeat the edge."""
    height, width = images.shape[2:]
    padded = F.pad(images, (pixels,) * 4, mode="replicate")
    shifted = torch.empty_like(images)
    for number, (down, right) in enumerate(_DIRECTIONS):
        top, left = pixels * (1 - down), pixels * (1 - right)
        chosen = places % len(_DIRECTIONS) == number
        shifted[chosen] = padded[chosen, :, top : top + height, left : left + width]
    return shifted
