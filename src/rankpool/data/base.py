"""What classification and few-shot data share: splits, normalisation and batch preparation."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from rankpool.checks import check_at_least
from rankpool.data import augment
from rankpool.data.images import ImageSet, send
from rankpool.data.spec import DataSpec
from rankpool.errors import InputError
from rankpool.seeding import derive_generator

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")

# Values prepared at once: what a CPU's cache holds, and on a GPU enough to hide the launches.
CPU_CHUNK = 2**20
GPU_CHUNK = 2**24


@dataclass
class Splits:
    """A data set's images. Labels index `classes` in every split."""

    train: ImageSet
    val: ImageSet
    test: ImageSet
    classes: tuple[str, ...]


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


class ImageData(LightningDataModule):
    """Base class of the DataModules. A data set implements `load`.

    Args:
        root: Folder that holds the data set, or receives its download.
        batch_size: Images, or few-shot episodes, in one step on one device.
        split_seed: Decides the splits, whatever the training seed.
        crop_padding: Pad by this many pixels and crop at random while training.
        flip: Mirror half of the training images.
        quarter_turns: Turn training images by multiples of 90 degrees. In few-shot data each
            turn of a class is a new class.
        noise: Deviation of Gaussian noise added to the normalised training images.
        training_seed: Decides the order and the augmentation. By default `seed_everything`'s.
    """

    splits: Splits
    spec: DataSpec
    split_advice = ""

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
    ) -> None:
        super().__init__()
        check_at_least(1, batch_size=batch_size)
        check_at_least(0, split_seed=split_seed, crop_padding=crop_padding, noise=noise)
        self.root = Path(root).expanduser()
        self.batch_size = batch_size
        self.split_seed = split_seed
        self.crop_padding = crop_padding
        self.flip = flip
        self.quarter_turns = quarter_turns
        self.noise = noise
        self.seed = torch.initial_seed() if training_seed is None else training_seed
        self.trained: DataSpec | None = None
        self._digests: dict[Split, np.ndarray] = {}
        self._state: dict[Split, Tensor] | None = None
        # The digests of each split of the run whose checkpoint was loaded.
        self.seen = {split: np.empty(0, np.int64) for split in SPLITS}

    def load(self) -> Splits:
        raise NotImplementedError

    def label_names(self) -> tuple[str, ...]:
        """The names of the labels that batches carry."""
        return self.splits.classes

    def setup(self, stage: str = "fit") -> None:
        """Read the data, once."""
        if hasattr(self, "splits"):
            return
        self.splits = self.load()
        height, width, channels = self.splits.train.shape
        if self.quarter_turns and height != width:
            raise InputError(f"data.quarter_turns needs square images, not {height}x{width}")
        train, names = self.splits.train, self.label_names()
        if self.trained is None and train.is_constant():
            raise InputError(
                f"All {len(train):,} training images are the same once decoded at "
                f"{height}x{width}, so there is nothing to learn from."
            )
        if train.deep and self.trained is None:
            mean, std, black = train.deep_statistics()
            self.spec = DataSpec(height, width, mean, std, names, deep=True, black=black)
        elif self.trained is None:
            self.spec = DataSpec(height, width, *train.channel_statistics(), names)
        else:  # `adopt` brings the normalisation
            self.spec = DataSpec(height, width, (0.0,) * channels, (1.0,) * channels, names)

    def adopt(self, spec: DataSpec) -> None:
        """Serve a trained network: take its normalisation, and refuse data that it cannot score."""
        self.trained = spec
        self.setup()
        ours, theirs = self.spec.shape, spec.shape
        if ours != theirs:
            raise InputError(f"The network was trained on images of {theirs}, and these are {ours}")
        self.spec = dataclasses.replace(spec, classes=self.spec.classes)

    def digests(self, split: Split) -> np.ndarray:
        """A number for each image of a split, equal where the pixels are."""
        if split not in self._digests:
            self._digests[split] = getattr(self.splits, split).digests()
        return self._digests[split]

    def content(self, split: Split) -> Iterator[bytes]:
        """What stands for a split in its fingerprint."""
        labels, places = getattr(self.splits, split).labels.unique(return_inverse=True)
        yield repr([str(self.splits.classes[label]) for label in labels.tolist()]).encode()
        yield places.numpy().tobytes()
        yield self.digests(split).tobytes()

    def fingerprint(self, split: Split) -> str:
        """Equal where a split has the same pixels and labels, wherever its files lie."""
        return hashlib.sha256(b"".join(self.content(split))).hexdigest()[:16]

    def state_dict(self) -> dict[str, Any]:
        """Which images the run learns from, so that no later test counts them."""
        if not hasattr(self, "splits"):
            return {}
        if self._state is None:
            self._state, learnt = {}, np.empty(0, np.int64)
            for split in SPLITS:  # a continued run may have learnt from what it once held out
                digests = np.union1d(np.setdiff1d(self.seen[split], learnt), self.digests(split))
                self._state[split], learnt = torch.from_numpy(digests), np.append(learnt, digests)
        return {"digests": self._state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seen |= {split: d.numpy() for split, d in state_dict.get("digests", {}).items()}
        self._state = None
        if self.trainer is None or self.trainer.state.fn == "fit":
            for split in SPLITS[1:]:  # now, and not once the training is over
                self._refuse_seen(split)

    def _refuse_seen(self, split: Split) -> None:
        learnt = np.concatenate([self.seen[earlier] for earlier in SPLITS[: SPLITS.index(split)]])
        if not (len(learnt) and hasattr(self, "splits")):
            return
        # A published data set may repeat a few images across its own splits.
        leaked = np.isin(self.digests(split), np.setdiff1d(learnt, self.seen[split]))
        if leaked.any():
            raise InputError(
                f"The data or its split has changed: the checkpoint has learnt from "
                f"{leaked.sum():,} images that would now validate or test it, of the "
                f"{len(leaked):,} in the {split} split. Keep the run's own split, or start a new "
                f"run.{self.split_advice}"
            )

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
        chunk = batch_size * max(1, budget // (batch_size * math.prod(images.shape)))
        generator = derive_generator(self.seed, "augment", self.epoch, self.rank, device=device)
        for index, pixels in enumerate(images.read(order.split(chunk), device)):
            if split != "train":
                yield from self.spec.normalize(pixels).split(batch_size)
                continue
            if turns is not None:
                pixels = augment.turn(pixels, send(turns[index * chunk :][:chunk], device))
            elif self.quarter_turns:
                pixels = augment.random_turn(pixels, generator)
            yield from self._augmented(pixels, generator).split(batch_size)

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
