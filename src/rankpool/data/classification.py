"""Batches of labelled images."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankpool.checks import check_fraction, check_number
from rankpool.data import augment
from rankpool.data.base import ImageData, Loader
from rankpool.data.images import ImageSet, send, stratified_split
from rankpool.data.spec import DataSpec
from rankpool.data.splits import Split, Splits
from rankpool.errors import InputError
from rankpool.seeding import derive_generator

# Evaluation keeps no activations, and a GPU is idle between small batches.
GPU_EVALUATION_FACTOR = 4


class Batch(NamedTuple):
    images: Tensor  # (N, C, H, W), normalised
    labels: Tensor  # (N,), or once mixed (N, classes) that sum to 1


class ClassificationData(ImageData):
    """Base class of the classification data sets.

    Args:
        val_fraction: Share of each training class that is held out for validation.
        mixup: Blend each training image with another, by a share drawn from Beta(alpha, alpha).
            This is the alpha, and 0 is off.
        cutmix: The same for a box that is pasted in. With both, half of the images get each.
    """

    def __init__(
        self, val_fraction: float = 0.1, mixup: float = 0.0, cutmix: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.val_fraction = check_fraction("data.val_fraction", val_fraction)
        self.mixup = check_number("data.mixup", mixup, 0)
        self.cutmix = check_number("data.cutmix", cutmix, 0)
        if (mixup or cutmix) and self.batch_size < 2:
            raise InputError("data.mixup and data.cutmix need a data.batch_size of 2 or more.")

    def with_validation(self, train: ImageSet, test: ImageSet, classes: tuple[str, ...]) -> Splits:
        """Make the three splits of a data set that comes with two."""
        return Splits(*stratified_split(train, self.val_fraction, self.split_seed), test, classes)

    def adopt(self, spec: DataSpec) -> None:
        super().adopt(spec)
        if self.spec.classes != spec.classes:
            odd = sorted(set(spec.classes) ^ set(self.spec.classes))
            raise InputError(
                f"The network knows {len(spec.classes)} classes and the data has "
                f"{len(self.spec.classes)}; in one of them only: {', '.join(odd[:10])}"
            )

    def loader(self, split: Split) -> Loader:
        if split == "train":
            count = self._training_count()
            return Loader(
                math.ceil(count / self.batch_size),
                lambda: self._batches(split, self._training_order(count), self.batch_size),
            )
        order = self.evaluation_share(split, len(getattr(self.splits, split)))
        size = self.batch_size * (1 if self.device.type == "cpu" else GPU_EVALUATION_FACTOR)
        return Loader(math.ceil(len(order) / size), lambda: self._batches(split, order, size))

    def _training_count(self) -> int:
        """Images per rank and epoch: the same on every rank, so that all take the same steps."""
        count = len(self.splits.train) // self.world_size
        if count < 2:
            raise InputError(
                f"{len(self.splits.train)} training images are too few for "
                f"{self.world_size} device(s)"
            )
        # Batch norm cannot train on a last batch of one image.
        return count - 1 if count % self.batch_size == 1 else count

    def _training_order(self, count: int) -> Tensor:
        generator = derive_generator(self.seed, "order", self.epoch)
        order = torch.randperm(len(self.splits.train), generator=generator)
        return order[self.rank :: self.world_size][:count].contiguous()

    def _batches(self, split: Split, order: Tensor, size: int) -> Iterator[Batch]:
        labels = send(getattr(self.splits, split).labels[order], self.device).split(size)
        images = self.prepared_images(split, order, size)
        if split != "train" or not (self.mixup or self.cutmix):
            return map(Batch, images, labels)
        mixer = augment.Mixer(self.mixup, self.cutmix, len(self.spec.classes), self.stream("mix"))
        return map(Batch._make, mixer(images, labels))
