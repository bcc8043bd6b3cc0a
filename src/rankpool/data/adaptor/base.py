"""From map-style Datasets to three splits that share no image."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset

from rankpool.checks import check_at_least, check_fraction
from rankpool.data.adaptor.items import PIECE, Items, Label, NotBytes, StreamedImages
from rankpool.data.cache import Arrays
from rankpool.data.classification import ClassificationData
from rankpool.data.decode import Shape
from rankpool.data.folders.progress import progress
from rankpool.data.framing import before_crop
from rankpool.data.images import ImageSet, TensorImages, choice_with_copies, pixel_digests
from rankpool.data.splits import SPLITS, Split, Splits, print_once
from rankpool.errors import InputError

# Items of each Dataset that show its shape, and whether it draws at random.
SAMPLE = 32


class AdaptedData(ClassificationData):
    """Base class of the data sets that come as map-style Datasets, from `datasets`.

    Args:
        test_fraction: Share of each training class that is held out, unless there is a test set.
        channels_first: Whether arrays and tensors are (C, H, W). By default their shape tells.
        memory_gb: Images that take more than this are read again in each epoch.
        workers: Processes that read.
    """

    _is_prepared = False

    def __init__(
        self,
        test_fraction: float = 0.2,
        channels_first: bool | None = None,
        memory_gb: float = 4.0,
        workers: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_at_least(0, memory_gb=memory_gb, workers=workers)
        self.test_fraction = check_fraction("data.test_fraction", test_fraction)
        self.channels_first = channels_first
        self.memory_gb = memory_gb
        self.workers = workers

    def datasets(self) -> dict[Split, Any]:
        """The training Dataset and any others. An item is an image and its label."""
        raise NotImplementedError

    def load(self) -> Splits:
        found = self.survey()
        classes = self.trained.classes if self.trained else tuple(found["classes"].tolist())
        if len(classes) < 2:
            raise InputError(f"Training needs two or more classes, and has only {classes[0]!r}.")
        digests = {s: found[f"{s}_digests"] for s in SPLITS if f"{s}_digests" in found}
        images = {split: self._images(found, split, classes) for split in digests}
        vars(self).pop("_items", None)  # frees the Datasets whose images are now held here
        self._is_prepared = bool(found["is_prepared"])
        places = _without_copies(digests)
        for split in (split for split in reversed(SPLITS) if split not in digests):
            if "train" in digests:
                held = self._held_out(split, places["train"], digests["train"], images["train"])
                places[split], places["train"] = places["train"][held], places["train"][~held]
            else:  # a trained network needs only the split that it is scored on
                places[split] = np.empty(0, np.int64)
            images[split] = next(iter(images.values()))
        train, val, test = (images[s].subset(torch.from_numpy(places[s])) for s in SPLITS)
        return Splits(train, val, test, classes)

    def _held_out(
        self, split: Split, places: np.ndarray, digests: np.ndarray, images: ImageSet
    ) -> np.ndarray:
        """Mark a share of every class among `places`. Copies of an image are marked together."""
        fraction = self.test_fraction if split == "test" else self.val_fraction
        labels = images.labels.numpy()[places]
        chosen = choice_with_copies(labels, digests[places], fraction, self.split_seed)
        if not chosen.any():
            raise InputError(f"There are too few different images to make a {split} split.")
        return chosen

    def setup(self, stage: str = "fit") -> None:
        super().setup(stage)
        if self._is_prepared:
            self.spec = replace(self.spec, normalizes=False)

    def survey(self) -> Arrays:
        """Read every item, as bytes if that loses nothing."""
        factors: list[int | None] = [255, 1, None]
        if self.trained:
            factors = [None] if self.trained.deep else [255, 1]
        for factor in factors[:-1]:
            with suppress(NotBytes):
                return self._survey(factor)
        return self._survey(factors[-1])

    def _survey(self, factor: int | None) -> Arrays:
        values = sum(len(items) * math.prod(items.shape) for items in self._items.values())
        keep = values * (1 if factor else 4) <= self.memory_gb * 1e9
        found: dict[str, Any] = {"factor": factor or 0}
        declared = _declared_classes(next(iter(self._items.values())).dataset)
        for split, items in self._items.items():
            count, items = len(items), replace(items, factor=factor)
            pixels = np.empty((count * keep, *items.shape), np.uint8 if factor else np.float32)
            digests, labels = np.empty(count, np.int64), list[Label]()
            chunks = torch.arange(count).split(PIECE)
            for piece, own in progress(items.pieces(chunks), f"Reading {items.name}", len(chunks)):
                places = slice(len(labels), len(labels) + len(own))
                digests[places] = pixel_digests(piece)
                labels += own
                if keep:
                    pixels[places] = piece
            names = _names(labels, _declared_classes(items.dataset) or declared, items.name)
            found |= {f"{split}_digests": digests, f"{split}_labels": [names[x] for x in labels]}
            found |= {f"{split}_pixels": pixels} if keep else {}
            found.setdefault("classes", list(dict.fromkeys([*declared, *names.values()])))
            # Floats from a transform may be normalised, in a way that `predict` cannot repeat.
            has_transform = getattr(_whole(items.dataset), "transform", None) is not None
            found.setdefault("is_prepared", has_transform and not factor)
        return {name: np.asarray(value) for name, value in found.items()}

    @cached_property
    def _items(self) -> dict[Split, Items]:
        datasets, every, shapes = self.datasets(), {}, set()
        for split in (split for split in SPLITS if split in datasets):
            dataset, name = datasets[split], f"the {split} set"
            is_map = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
            if isinstance(dataset, IterableDataset) or not is_map or not len(dataset):
                raise InputError(
                    f"The {split} set must be a map-style Dataset, with a length and at least one "
                    f"item. This {type(dataset).__name__} is not."
                )
            every[split] = items = Items(dataset, name, self.channels_first, self.workers)
            for index in np.linspace(0, len(items) - 1, SAMPLE, dtype=int).tolist():
                (values, _), (again, _) = items.item(index), items.item(index)
                if not np.array_equal(values, again, equal_nan=True):
                    raise InputError(
                        f"Item {index} of {name} is another image each time that it is read. Give "
                        "the Dataset no random transform, and augment with data.transform."
                    )
                shapes.add(values.shape)
        shape, resize = self._stored_shape(shapes), self.framing().resize
        return {split: replace(items, shape=shape, resize=resize) for split, items in every.items()}

    def _stored_shape(self, shapes: set[Shape]) -> Shape:
        """Images of one size keep it, unless the network takes fewer pixels."""
        if self.trained:
            return self.trained.stored_shape
        framing, sizes = self.framing(), sorted({shape[:2] for shape in shapes})
        if framing.size:
            stored = framing.stored or before_crop(framing.size, framing.crop_fraction)
            if framing.stored or sizes[1:] or math.prod(sizes[0]) > math.prod(stored):
                sizes = [stored]
        elif sizes[1:]:
            raise InputError(
                f"The images have several sizes, such as {sizes[0]} and {sizes[-1]}. Choose one "
                "with --data.image_size."
            )
        return *sizes[0], max(shape[2] for shape in shapes)

    def _images(self, found: Arrays, split: Split, classes: tuple[str, ...]) -> ImageSet:
        numbers, names = (
            {name: n for n, name in enumerate(classes)},
            found[f"{split}_labels"].tolist(),
        )
        if unknown := sorted(set(names) - numbers.keys()):
            raise InputError(
                f"The {split} set has classes that training lacks: {', '.join(unknown[:10])}."
            )
        labels, factor = torch.tensor([numbers[name] for name in names]), int(found["factor"])
        if f"{split}_pixels" in found:
            return TensorImages(found[f"{split}_pixels"], labels, deep=not factor)
        items = replace(self._items[split], factor=factor or None)
        return StreamedImages(items, torch.arange(len(labels)), labels, found[f"{split}_digests"])


def _whole(dataset: Any) -> Any:
    return _whole(dataset.dataset) if isinstance(dataset, Subset) else dataset


def _declared_classes(dataset: Any) -> list[str]:
    """The `classes` that torchvision's labels index, if they are what tells those apart."""
    dataset = _whole(dataset)
    names = [str(name) for name in getattr(dataset, "classes", ())]
    is_renumbered = getattr(dataset, "target_transform", None) is not None
    return [] if is_renumbered or len(set(names)) < len(names) else names


def _names(labels: list[Label], declared: Sequence[str], owner: str) -> dict[Label, str]:
    """The name of each label, in the labels' order."""
    distinct = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
    numbers = [label for label in distinct if isinstance(label, int)] if declared else []
    if numbers and numbers[-1] >= len(declared):
        raise InputError(f"There is a label {numbers[-1]} in {owner}, of {len(declared)} classes.")
    return {label: str(label) for label in distinct} | {n: declared[n] for n in numbers}


def _without_copies(digests: dict[Split, np.ndarray]) -> dict[Split, np.ndarray]:
    """The places that each set keeps. An image that is in several stays in the latest only."""
    places, later = {}, np.empty(0, np.int64)
    for split, own in reversed(digests.items()):
        places[split], later = np.flatnonzero(~np.isin(own, later)), np.append(later, own)
        if not len(places[split]):
            raise InputError(
                f"Every image of the {split} set is in a later set too. Leave out a "
                "validation or test set to have it made from the training images."
            )
        if count := len(own) - len(places[split]):
            print_once(f"Left out {count:,} {split} image(s) that a later split has too.")
    return places
