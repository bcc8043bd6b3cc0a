"""What a classification test measures besides accuracy and loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.classification import MulticlassConfusionMatrix

from rankpool.tasks.scores import total

SHIFTS = (1, 2)
_DIRECTIONS = ((0, 1), (1, 0), (0, -1), (-1, 0))


def shift(images: Tensor, indices: Tensor, pixels: int) -> Tensor:
    """Move each image right, down, left or up, by its index in turn, and repeat the edge."""
    height, width = images.shape[2:]
    padded = F.pad(images, (pixels,) * 4, mode="replicate")
    shifted = torch.empty_like(images)
    for number, (down, right) in enumerate(_DIRECTIONS):
        top, left = pixels * (1 - down), pixels * (1 - right)
        chosen = indices % len(_DIRECTIONS) == number
        shifted[chosen] = padded[chosen, :, top : top + height, left : left + width]
    return shifted


class ShiftScores(nn.Module):
    """Accuracy on shifted images, and the share of predictions that the shift leaves alone."""

    def __init__(self, pixels: int) -> None:
        super().__init__()
        self.pixels = pixels
        self.count, self.correct, self.unchanged = total(), total(), total()

    def update(self, shifted: Tensor, unshifted: Tensor, labels: Tensor) -> None:
        self.count.update(torch.ones_like(labels))
        self.correct.update(shifted == labels)
        self.unchanged.update(shifted == unshifted)

    def compute(self) -> dict[str, float]:
        count = float(self.count.compute())
        return {
            f"shift{self.pixels}_accuracy": float(self.correct.compute()) / count,
            f"shift{self.pixels}_consistency": float(self.unchanged.compute()) / count,
        }


class ClassScores(nn.Module):
    """The confusion matrix, true classes as rows, and the accuracy of each class that occurs."""

    def __init__(self, classes: tuple[str, ...]) -> None:
        super().__init__()
        self.classes = classes
        self.confusion = MulticlassConfusionMatrix(len(classes), validate_args=False)

    def compute(self) -> dict[str, Any]:
        matrix = self.confusion.compute().tolist()
        accuracy = {
            name: row[label] / sum(row) if sum(row) else None
            for label, (name, row) in enumerate(zip(self.classes, matrix, strict=True))
        }
        return {"class_accuracy": accuracy, "confusion_matrix": matrix}
