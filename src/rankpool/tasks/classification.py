"""Image classification."""

from typing import Any

import torch
from torch import Tensor

from rankpool.data import Batch, ClassificationData
from rankpool.tasks.base import Task
from rankpool.tasks.diagnostics import SHIFTS, ClassScores, ShiftScores, shift


class Classifier(Task):
    """Trains a network with cross-entropy."""

    data_class = ClassificationData

    def create_modules(self, restoring: bool) -> None:
        self.network = self.create_network(len(self.spec.classes), restoring)

    def forward(self, images: Tensor) -> Tensor:
        """Map normalised images (N, C, H, W) to log-probabilities (N, classes)."""
        logits = self.network(images)
        return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))

    def inputs(self, batch: Batch) -> tuple[Tensor, ...]:
        return (batch.images,)

    def test_meters(self, batch: Batch) -> dict[str, Any]:
        shifts = {f"shift{pixels}": ShiftScores(pixels) for pixels in SHIFTS}
        return shifts | {"classes": ClassScores(self.spec.classes)}

    def measure(self, meters: dict[str, Any], batch: Batch, predicted: Tensor) -> None:
        meters["classes"].confusion.update(predicted, batch.labels)
        for pixels in SHIFTS:
            shifted = self(shift(batch.images, batch.indices, pixels)).argmax(-1)
            meters[f"shift{pixels}"].update(shifted, predicted, batch.labels)
