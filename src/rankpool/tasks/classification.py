"""Image classification."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from rankpool.checks import check_number
from rankpool.data import ClassificationData, DataSpec
from rankpool.errors import InputError
from rankpool.run_folder import SHIFTS
from rankpool.tasks.base import Task
from rankpool.tasks.scores import Columns, class_scores, main_labels, share, shift


class Classifier(Task):
    """Trains a network on batches of (images, labels).

    Args:
        class_weights: A weight in the loss for each class, in their order. `balanced` makes all
            classes count alike, however many training images they have.
    """

    data_class = ClassificationData

    def __init__(
        self,
        network: str | nn.Module = "convnet",
        *args: Any,
        class_weights: Literal["balanced"] | list[float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, *args, **kwargs)
        if class_weights not in (None, "balanced"):
            self.class_weights = torch.tensor([check_number("A weight", w) for w in class_weights])
            if not (self.class_weights > 0).all():
                raise InputError(f"Class weights must be above 0, not {class_weights}.")

    def create_modules(self, spec: DataSpec, restoring: bool) -> None:
        self.network = self.create_network(spec, len(spec.classes), restoring)

    def forward(self, images: Tensor) -> Tensor:
        """Map normalised images (N, C, H, W) to log-probabilities (N, classes)."""
        logits = self.network(images)
        return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))

    def unpack(self, batch: Any) -> tuple[tuple[Tensor, ...], Tensor]:
        images, labels, *_ = batch
        is_mixed = labels.is_floating_point() and labels.shape[1:].numel() > 1
        return (images,), labels if is_mixed else labels.flatten().long()

    def backbone(self) -> list[nn.Module]:
        layers = super().backbone()
        heads = [layer for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)]
        heads = [h for h in heads if not self.spec or len(h.weight) == len(self.spec.classes)]
        return [layer for layer in layers if layer not in heads[-1:]]

    def build(self, spec: DataSpec, restoring: bool = False) -> None:
        super().build(spec, restoring)
        if self.class_weights is not None and len(self.class_weights) != len(spec.classes):
            raise InputError(
                f"model.class_weights has {len(self.class_weights)} weights for "
                f"{len(spec.classes)} classes."
            )

    def build_for(self, data: Any, loader: Callable[[], Any] | None = None) -> None:
        super().build_for(data, loader)
        if self.hparams["class_weights"] != "balanced" or self.class_weights is not None:
            return
        if isinstance(data, ClassificationData):
            labels = data.splits.train.labels
        elif loader:
            with isolate_rng():
                labels = torch.cat([main_labels(self.unpack(batch)[1]) for batch in loader()])
        else:
            return
        sizes = labels.bincount(minlength=len(self.spec.classes) if self.spec else 0)
        self.class_weights = sizes.sum() / (sizes > 0).sum() / sizes.clamp(min=1)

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
        names = self.spec.classes if self.spec else ()
        return scores | class_scores(predicted, labels, names, tables=self.trainer.testing)
