"""A data set's splits: their normalisation, their fingerprints, and the guard against leaks."""

import dataclasses
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from rankpool.data.images import ImageSet
from rankpool.data.spec import DataSpec
from rankpool.errors import InputError

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


@dataclass
class Splits:
    """A data set's images. Labels index `classes` in every split."""

    train: ImageSet
    val: ImageSet
    test: ImageSet
    classes: tuple[str, ...]


class SplitData(LightningDataModule):
    """Holds the splits that `load` gives, and what a network must know of them."""

    splits: Splits
    spec: DataSpec
    split_advice = ""

    def __init__(self) -> None:
        super().__init__()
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

    def suit(self, network: Any, options: dict[str, Any]) -> None:
        """Hear which network will take the images, before they are read."""

    def setup(self, stage: str = "fit") -> None:
        """Read the data, once."""
        if hasattr(self, "splits"):
            return
        self.splits = self.load()
        height, width, channels = self.splits.train.shape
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
