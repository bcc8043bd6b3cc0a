"""Image classification."""

from typing import Any

import torch
from torch import Tensor

from rankpool.data import ClassificationData, DataSpec
from rankpool.run_folder import SHIFTS
from rankpool.tasks.base import Task
from rankpool.tasks.scores import Columns, class_scores, share, shift


class Classifier(Task):
    """Trains a network on batches of (images, labels)."""

    data_class = ClassificationData

    def create_modules(self, spec: DataSpec, restoring: bool) -> None:
        self.network = self.create_network(spec, len(spec.classes), restoring)

    def forward(self, images: Tensor) -> Tensor:
        """Map normalised images (N, C, H, W) to log-probabilities (N, classes)."""
        logits = self.network(images)
        return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))

    def unpack(self, batch: Any) -> tuple[tuple[Tensor, ...], Tensor]:
        images, labels, *_ = batch
        return (images,), labels.flatten().long()

    def measure(self, batch: Any) -> Columns:
        """A test also predicts for shifted images."""
        columns, ((images, *rest), _) = super().measure(batch), self.unpack(batch)
        if self.trainer.testing and images.ndim == 4:
            # Each image's place in its split, of which every rank has every n-th.
            own = self.scored.count + torch.arange(len(images), device=self.device)
            places = own * self.trainer.world_size + self.global_rank
            for pixels in SHIFTS:
                columns[f"shift{pixels}"] = self(shift(images, places, pixels), *rest).argmax(-1)
        return columns

    def summarize(self, samples: Columns) -> dict[str, Any]:
        scores, predicted, labels = (
            super().summarize(samples),
            samples["predicted"],
            samples["labels"],
        )
        for name in (name for name in samples if name.startswith("shift")):
            scores[f"{name}_accuracy"] = share(samples[name] == labels)
            scores[f"{name}_consistency"] = share(samples[name] == predicted)
        if self.trainer.testing:
            scores |= class_scores(predicted, labels, self.spec.classes if self.spec else ())
        return scores
