"""A data set's splits: their normalisation, their fingerprints, and the guard against leaks."""

import dataclasses
import functools
import hashlib
import multiprocessing
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from rankpool.checks import check_at_least, check_choice, check_number
from rankpool.data.framing import Framing, Resize
from rankpool.data.images import ImageSet
from rankpool.data.spec import DataSpec
from rankpool.errors import InputError
from rankpool.networks.pretrained import PretrainedInput, pretrained_input

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
# At this size, one image's first 64 feature maps take 4 GB.
LARGEST_SIDE = 4096


@dataclass
class Splits:
    """A data set's images. Labels index `classes` in every split."""

    train: ImageSet
    val: ImageSet
    test: ImageSet
    classes: tuple[str, ...]


class SplitData(LightningDataModule):
    """Holds the splits that `load` gives, and what a network must know of them.

    Args:
        image_size: The side, or the height and width, of the network's input. By default a
            pretrained model's own, or else that of the images: for files, their median size, with
            the longer side at most 64.
        resize: How images of another aspect ratio are made to fit. By default they are cropped
            for a pretrained model, and otherwise stretched.
        crop_fraction: The central share of each side that the network sees. By default a
            pretrained model's own if the images are cropped, and otherwise 1.
        normalization: Whose mean and deviation scale the pixels: by default the training
            split's, or else those that a pretrained model was trained with.
    """

    splits: Splits
    spec: DataSpec
    split_advice = ""

    def __init__(
        self,
        image_size: int | tuple[int, int] | None = None,
        resize: Resize | None = None,
        crop_fraction: float | None = None,
        normalization: Literal["data", "model"] | None = None,
    ) -> None:
        super().__init__()
        size = (image_size,) * 2 if isinstance(image_size, int) else image_size and (*image_size,)
        check_at_least(1, image_size=min(size) if size else None)
        if size and size[0] * size[1] > LARGEST_SIDE**2:
            raise InputError(
                f"data.image_size is {size[0]}x{size[1]}, and images can be scaled to "
                f"at most as many pixels as {LARGEST_SIDE}x{LARGEST_SIDE}."
            )
        check_choice("data.resize", resize or "crop", get_args(Resize))
        self.normalization = normalization or "data"
        check_choice("data.normalization", self.normalization, ("data", "model"))
        if crop_fraction is not None:
            check_number("data.crop_fraction", crop_fraction, 0.25, 1)
        asked = {"size": size, "resize": resize, "crop_fraction": crop_fraction}
        self._asked: dict[str, Any] = {key: value for key, value in asked.items() if value}
        self.pretrained: PretrainedInput | None = None
        # That of a network which is only scored, and that of a checkpoint which trains on.
        self.trained: DataSpec | None = None
        self.continued: DataSpec | None = None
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
        if not hasattr(self, "splits") and self.trained is None:
            self.pretrained = pretrained_input(network, options)

    def framing(self) -> Framing:
        """The user's settings, over a checkpoint's or a pretrained model's."""
        if self.trained:
            return self.trained.framing
        usual = Framing()
        if self.continued:
            usual = self.continued.framing
        elif self.pretrained:  # whoever pads or stretches wants all of the image
            crops = self._asked.get("resize", "crop") == "crop"
            usual = Framing(
                self.pretrained.size, "crop", self.pretrained.crop_fraction if crops else 1
            )
        chosen = dataclasses.replace(usual, **self._asked)
        return usual if chosen == usual else dataclasses.replace(chosen, stored=None)

    def setup(self, stage: str = "fit") -> None:
        """Read the data, once."""
        if hasattr(self, "splits"):
            return
        if task := getattr(self.trainer, "lightning_module", None):  # Lightning sets data up first
            self.continued = self.continued or _own_spec(task)
            self.suit(task.hparams.get("network"), task.hparams.get("network_options") or {})
        if self.normalization == "model" and not (self.pretrained or self.trained):
            raise InputError(
                "data.normalization=model needs a pretrained timm or torchvision model."
            )
        self.splits = self.load()
        train, framing = self.splits.train, self.framing()
        stored = train.shape[:2]
        if self.trained:
            self.spec = dataclasses.replace(self.trained, classes=self.label_names())
            return
        if train.is_constant():
            raise InputError(
                f"All {len(train):,} training images are the same once decoded at "
                f"{stored[0]}x{stored[1]}, so there is nothing to learn from."
            )
        size, (mean, std, black) = framing.size or stored, self._statistics(train)
        self.spec = DataSpec(
            *(*size, mean, std, self.label_names()),
            deep=train.deep,
            black=black,
            resize=framing.resize,
            crop_fraction=framing.crop_fraction,
            stored=None if stored == size and framing.crop_fraction == 1 else stored,
        )
        if self.pretrained or self.spec.stored:
            print_once(self._describe_input())

    def _statistics(self, train: ImageSet) -> tuple[tuple[float, ...], tuple[float, ...], float]:
        """Each channel's mean and deviation, and the level of black."""
        model, channels = self.pretrained, train.shape[2]
        if self.normalization == "data" or model is None:
            return train.deep_statistics() if train.deep else (*train.channel_statistics(), 0.0)
        if train.deep:
            raise InputError(
                "data.normalization=model is for 8-bit images, and these are deeper, so their "
                "range is not known. Use data.normalization=data."
            )
        if channels == len(model.mean):
            return model.mean, model.std, 0.0
        return (
            (statistics.mean(model.mean),) * channels,
            (statistics.mean(model.std),) * channels,
            0.0,
        )

    def _describe_input(self) -> str:
        spec, model = self.spec, self.pretrained
        own = " ({} was trained at {}x{})".format(model.name, *model.size) if model else ""
        return (
            f"The network's input is {spec.height}x{spec.width}{own}, with resize={spec.resize}, "
            f"crop_fraction={spec.crop_fraction:.3g} and normalization={self.normalization}"
        )

    def adopt(self, spec: DataSpec) -> None:
        """Serve a trained network: prepare images as it knows them, and refuse other shapes."""
        self.trained = spec
        self.setup()
        ours = self.splits.train.shape if hasattr(self, "splits") else self.spec.stored_shape
        if ours != spec.stored_shape:
            raise InputError(
                "The network was trained on images of {}x{} with {} channel(s), and these are "
                "{}x{} with {}".format(*spec.stored_shape, *ours)
            )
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


def _own_spec(task: Any) -> DataSpec | None:
    """That of a task which has been built for images that we prepared."""
    spec = getattr(task, "spec", None)
    return spec if isinstance(spec, DataSpec) and spec.normalizes else None


@rank_zero_only
@functools.lru_cache(maxsize=2)  # a study's runs would each repeat their folder and their input
def print_once(text: str) -> None:
    if multiprocessing.parent_process() is None:  # or the parent has printed it
        print(text, flush=True)
