"""A Dataset's items as pixels of one shape, and labels."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader

from rankpool.data.decode import Shape, convert_image
from rankpool.data.framing import Resize
from rankpool.data.images import ImageSet, send
from rankpool.errors import InputError, blaming_settings

Label = int | str

# Items that a worker reads at once.
PIECE = 256
# An axis of up to this length may be channels, as in RGBA.
FEW_CHANNELS = 4


class NotBytes(InputError):
    """The values do not fit 8 bits at the factor that was tried."""


@dataclass(frozen=True)
class Items:
    """Reads a map-style Dataset.

    Attributes:
        name: What messages call it.
        factor: What turns floats into whole bytes, 255 or 1. None keeps the depth of all values.
    """

    dataset: Any
    name: str
    channels_first: bool | None = None
    workers: int = 0
    shape: Shape = (0, 0, 0)
    resize: Resize = "stretch"
    factor: int | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def item(self, index: int) -> tuple[np.ndarray, Label]:
        """An image's own values (H, W, C) at its own size, and its label."""
        with blaming_settings(f"Cannot read item {index} of {self.name}"):
            item = self.dataset[index]
        if isinstance(item, Mapping) and {"image", "label"} <= item.keys():
            item = item["image"], item["label"]
        with self._refusing(index):
            if not isinstance(item, tuple | list) or len(item) < 2:
                raise ValueError(f"it is a {type(item).__name__}, not an (image, label) pair")
            return _values(item[0], self.channels_first), _label(item[1])

    def piece(self, indices: list[int]) -> tuple[np.ndarray, list[Label]]:
        deep, labels = self.factor is None, []
        pixels = np.empty((len(indices), *self.shape), np.float32 if deep else np.uint8)
        for place, index in enumerate(indices):
            values, label = self.item(index)
            with self._refusing(index):
                values = _in_byte_units(values, self.factor)
                if values.shape != self.shape:
                    values = values if values.dtype == np.uint8 else values / np.float32(255)
                    values = convert_image(values, self.shape, deep, self.resize)
            pixels[place] = values
            labels.append(label)
        return pixels, labels

    def pieces(self, chunks: Sequence[Tensor]) -> Iterator[tuple[np.ndarray, list[Label]]]:
        lists: Any = [chunk.tolist() for chunk in chunks]
        loader = DataLoader(
            lists,
            batch_size=None,
            collate_fn=self.piece,
            num_workers=self.workers if len(lists) > 1 else 0,
            generator=torch.Generator(),  # or it would draw from the one that dropout uses
        )
        return iter(loader)

    @contextmanager
    def _refusing(self, index: int) -> Iterator[None]:
        try:
            yield
        except NotBytes:
            raise
        except ValueError as error:
            raise InputError(f"Item {index} of {self.name} cannot be used: {error}.") from None


@dataclass
class StreamedImages(ImageSet):
    """Images that are taken from their Dataset whenever they are read."""

    items: Items
    places: Tensor
    labels: Tensor
    known_digests: np.ndarray

    def __post_init__(self) -> None:
        self.shape, self.deep = self.items.shape, self.items.factor is None

    def subset(self, indices: Tensor) -> "StreamedImages":
        return replace(
            self,
            places=self.places[indices],
            labels=self.labels[indices],
            known_digests=self.known_digests[indices.numpy()],
        )

    def digests(self) -> np.ndarray:
        return self.known_digests

    def read(self, chunks: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
        for pixels, _ in self.items.pieces([self.places[chunk] for chunk in chunks]):
            yield send(torch.from_numpy(pixels), device)


def _values(image: Any, channels_first: bool | None) -> np.ndarray:
    if isinstance(image, Image.Image):
        return _picture(image)
    if not isinstance(image, np.ndarray | Tensor):
        raise ValueError(f"its image is a {type(image).__name__}, not a PIL image or an array")
    values = image.numpy(force=True) if isinstance(image, Tensor) else image
    if values.ndim not in (2, 3) or not values.size or values.dtype.kind not in "buif":
        raise ValueError(
            f"its image is {values.dtype} {values.shape}, and must be numbers with a height, a "
            "width and, optionally, channels"
        )
    if values.ndim == 3 and channels_first is None:
        first, middle, last = values.shape  # channels are few, or else the rest is square
        channels_first = first <= FEW_CHANNELS or middle == last
        if channels_first == (last <= FEW_CHANNELS or first == middle):
            raise ValueError(
                f"an image of {values.shape} may have its channels first or last. Set "
                "data.channels_first to true or false"
            )
    return (
        values.transpose(1, 2, 0) if channels_first and values.ndim == 3 else np.atleast_3d(values)
    )


def _picture(image: Image.Image) -> np.ndarray:
    """As its file would be read: upright, on white, and grey or RGB."""
    image = ImageOps.exif_transpose(image) if "exif" in image.info else image
    if image.mode in ("L", "RGB", "F") or image.mode.startswith("I"):
        return np.atleast_3d(np.asarray(image))
    channels = 1 if Image.getmodebase(image.mode) == "L" else 3
    return convert_image(image, (image.height, image.width, channels), False, "stretch")


def _label(label: Any) -> Label:
    if isinstance(label, Tensor | np.ndarray | np.generic | list | tuple):
        values = label.numpy(force=True) if isinstance(label, Tensor) else np.ravel(label)
        if values.size == 1:
            label = values.item()
        elif values[values != 0].tolist() == [1]:  # one-hot
            label = int(values.argmax())
    if isinstance(label, bytes):
        label = label.decode()
    if isinstance(label, str) and label:
        return label
    if isinstance(label, int | float) and label >= 0 and label % 1 == 0:
        return int(label)
    shown = " ".join(repr(label).split())
    raise ValueError(f"its label is {shown:.60}, and must be one class: a name or a number from 0")


def _in_byte_units(values: np.ndarray, factor: int | None) -> np.ndarray:
    """As for files, full white is 1 in floats and 65,535 in deep integers."""
    if values.dtype == np.uint8:
        return values
    if values.dtype == bool:
        return values * np.uint8(255)
    is_float = values.dtype.kind == "f"
    if is_float and not np.isfinite(values).all():
        raise ValueError("some of its values are not finite")
    if factor is None:
        return (values * np.float32(255 if is_float else 255 / (2**16 - 1))).astype(np.float32)
    scaled = values * np.float32(factor if is_float else 1)
    whole = scaled.round().clip(0, 255)
    if values.dtype.name == "uint16" or abs(scaled - whole).max() > 1e-3:
        raise NotBytes("The network was trained on 8-bit images, and these are deeper.")
    return whole.astype(np.uint8)
