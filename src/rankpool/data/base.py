"""What classification and few-shot data share: their loaders, and the preparation of batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankpool.checks import check_at_least, check_number
from rankpool.data import augment
from rankpool.data.images import ImageSet, send
from rankpool.data.splits import Split, SplitData
from rankpool.errors import InputError
from rankpool.seeding import derive_generator, derive_seed

# Values prepared at once: what a CPU's cache holds, and on a GPU enough to hide the launches.
CPU_CHUNK = 2**20
GPU_CHUNK = 2**24


@dataclass
class Loader:
    """Ready batches, in the form that Lightning takes in place of a DataLoader."""

    length: int
    batches: Callable[[], Iterator[Any]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        # A generator, because Lightning calls iter() before a resumed run knows its epoch.
        yield from self.batches()


class ImageData(SplitData):
    """Base class of the DataModules. A data set implements `load`.

    Args:
        root: Folder that holds the data set, or receives its download.
        batch_size: Images, or few-shot episodes, in one step on one device.
        split_seed: Decides the splits, whatever the training seed.
        crop_padding: Pad by this many pixels and crop at random while training.
        flip: Mirror half of the training images.
        quarter_turns: Turn training images by multiples of 90 degrees. In few-shot data each
            turn of a class is a new class.
        transform: A torchvision v2 transform such as RandAugment, or a list of them, with a draw
            for each training image. A `size` is by default the images' own.
        noise: Deviation of Gaussian noise added to the normalised training images.
        erase: Probability that a random box of a training image is erased.
        training_seed: Decides the order and the augmentation. By default `seed_everything`'s.
    """

    def __init__(
        self,
        root: str = "data",
        batch_size: int = 128,
        split_seed: int = 0,
        crop_padding: int = 0,
        flip: bool = False,
        quarter_turns: bool = False,
        noise: float = 0.0,
        training_seed: int | None = None,
        transform: augment.Transforms | None = None,
        erase: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_at_least(1, batch_size=batch_size)
        check_at_least(0, split_seed=split_seed, crop_padding=crop_padding, noise=noise)
        self.root = Path(root).expanduser()
        self.batch_size = batch_size
        self.split_seed = split_seed
        self.crop_padding = crop_padding
        self.flip = flip
        self.quarter_turns = quarter_turns
        self.noise = noise
        self.transform = transform
        self.erase = check_number("data.erase", erase, 0, 1)
        self.seed = torch.initial_seed() if training_seed is None else training_seed

    def setup(self, stage: str = "fit") -> None:
        super().setup(stage)
        height, width, _ = self.splits.train.shape
        if self.quarter_turns and height != width:
            raise InputError(f"data.quarter_turns needs square images, not {height}x{width}")
        if self.trained is None:
            _ = self._each_image  # refuses a transform that does not suit the images

    @cached_property
    def _each_image(self) -> augment.EachImage | None:
        if not self.transform:
            return None
        return augment.EachImage(self.transform, self.splits.train, self.spec)

    def loader(self, split: Split) -> Loader:
        raise NotImplementedError

    def train_dataloader(self) -> Loader:
        return self.loader("train")

    def val_dataloader(self) -> Loader:
        return self.loader("val")

    def test_dataloader(self) -> Loader:
        return self.loader("test")

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    @property
    def epoch(self) -> int:
        """The epoch whose batches are due. `overfit_batches` asks for the same ones every time."""
        trainer: Any = self.trainer
        return 0 if trainer is None or trainer.overfit_batches else trainer.current_epoch

    @property
    def rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def world_size(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    def stream(self, purpose: str) -> np.random.Generator:
        """This epoch's and rank's draws for one purpose, which no other setting changes."""
        return np.random.default_rng(derive_seed(self.seed, purpose, self.epoch, self.rank))

    def values_of(self, images: ImageSet) -> int:
        """Of one image, as it is stored or as the network gets it, whichever has more."""
        return max(math.prod(images.shape), math.prod(self.spec.shape))

    def evaluation_share(self, split: Split, count: int) -> Tensor:
        """This rank's part of `count` samples. Nothing is padded, so each counts once."""
        self._refuse_seen(split)
        if count < self.world_size:
            raise InputError(
                f"The {split} split has {count} samples for {self.world_size} devices; "
                "each device needs at least one"
            )
        return torch.arange(self.rank, count, self.world_size)

    def prepared_images(
        self, split: Split, order: Tensor, batch_size: int, turns: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Yield the images of `order` in batches: normalised, and augmented when training.

        Args:
            turns: Quarter turns for each entry of `order`, in place of random ones.
        """
        images: ImageSet = getattr(self.splits, split)
        device = self.device
        budget = CPU_CHUNK if device.type == "cpu" else GPU_CHUNK
        chunk = batch_size * max(1, budget // (batch_size * self.values_of(images)))
        if split != "train":
            for pixels in images.read(order.split(chunk), device):
                yield from self.spec.normalize(pixels).split(batch_size)
            return
        generator = derive_generator(self.seed, "augment", self.epoch, self.rank, device=device)
        erasing = self.stream("erase")
        for index, pixels in enumerate(self._transformed(images, order.split(chunk))):
            if turns is not None:
                pixels = augment.turn(pixels, send(turns[index * chunk :][:chunk], device))
            elif self.quarter_turns:
                pixels = augment.random_turn(pixels, generator)
            prepared = self._augmented(pixels, generator)
            if self.erase:
                prepared = augment.erase(prepared, self.erase, erasing)
            yield from prepared.split(batch_size)

    def _transformed(self, images: ImageSet, chunks: Sequence[Tensor]) -> Iterator[Tensor]:
        """A transform runs on the host, where a call for each image keeps no GPU waiting."""
        if (transform := self._each_image) is None:
            return images.read(chunks, self.device)
        seeds = self.stream("transform")
        return (
            send(transform(pixels, int(seeds.integers(2**32))), self.device)
            for pixels in images.read(chunks, torch.device("cpu"))
        )

    def _augmented(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        if self.crop_padding:
            pixels = augment.random_crop(
                pixels, self.crop_padding, generator, 255 * self.spec.black
            )
        if self.flip:
            pixels = augment.random_flip(pixels, generator)
        images = self.spec.normalize(pixels)
        if self.noise:
            images += torch.empty_like(images).normal_(0, self.noise, generator=generator)
        return images
