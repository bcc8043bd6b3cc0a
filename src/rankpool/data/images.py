"""Labelled images, read many at a time."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

# The rest of a GPU's free memory is left to the network.
DEVICE_MEMORY_SHARE = 0.4
# Enough to fix a mean to three digits, so that larger sets cost no more.
STATISTICS_BYTES = 2**24
# The darkest values may be dead pixels, and say nothing of the background.
DEAD_SHARE = 0.001


class ImageSet(ABC):
    """Images of one shape, with a label for each.

    Attributes:
        labels: (N,) integers, on the CPU.
        shape: Height, width and channels.
        deep: The pixels have more than 8 bits, and come as float32 in the units of bytes.
    """

    labels: Tensor
    shape: tuple[int, int, int]
    deep = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.deep else torch.uint8

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def read(self, chunks: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
        """Yield the pixels (n, H, W, C) of each chunk of indices, on the device."""

    @abstractmethod
    def subset(self, indices: Tensor) -> "ImageSet": ...

    def digests(self) -> np.ndarray:
        """A number for each image, equal where the pixels are."""
        size = max(1, STATISTICS_BYTES // math.prod(self.shape))
        chunks = self.read(torch.arange(len(self)).split(size), torch.device("cpu"))
        return np.concatenate([pixel_digests(chunk.numpy()) for chunk in chunks])

    def is_constant(self) -> bool:
        """Whether there are several images, and all are the same."""
        if len(self) < 2:
            return False
        cpu = torch.device("cpu")
        (pair,) = self.read([torch.tensor([0, len(self) - 1])], cpu)
        return torch.equal(*pair) and all(
            (pixels == pair[0]).all()
            for pixels in self.read(torch.arange(len(self)).split(256), cpu)
        )

    def sample(self, least: int) -> Iterator[Tensor]:
        """The pixels of a fixed choice of images, `least` at a time."""
        count = max(least, STATISTICS_BYTES // math.prod(self.shape))
        sample = torch.from_numpy(np.random.default_rng(0).permutation(len(self))[:count])
        return self.read(sample.split(least), torch.device("cpu"))

    def deep_statistics(self) -> tuple[tuple[float, ...], tuple[float, ...], float]:
        """Like `channel_statistics`, for values that no histogram holds, and their black level."""
        values = torch.cat(list(self.sample(16))).flatten(0, 2).numpy()
        mean, std = values.mean(0, np.float64) / 255, values.std(0, np.float64) / 255
        std = np.where(std > 1e-7 * abs(mean), std, 1.0)  # above float32's rounding
        black = float(np.quantile(values, DEAD_SHARE, method="lower")) / 255
        return tuple(mean.tolist()), tuple(std.tolist()), black

    def channel_statistics(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return each channel's mean and deviation on a 0..1 scale, from a fixed sample."""
        histogram = torch.zeros(self.shape[2], 256, dtype=torch.float64)
        for pixels in self.sample(256):
            for channel, values in enumerate(pixels.unbind(-1)):
                histogram[channel] += values.flatten().bincount(minlength=256)
        # Sums of whole numbers are exact, so every machine finds the same figures.
        total, first, second = (histogram @ torch.arange(256.0).double() ** n for n in range(3))
        mean = first / total / 255
        std = (second / total / 255**2 - mean**2).clamp(min=0).sqrt()
        return tuple(mean.tolist()), tuple(std.where(std > 1e-6, 1.0).tolist())


class TensorImages(ImageSet):
    """Images held as one tensor of bytes (N, H, W, C).

    They move to a GPU that has room for them, and otherwise stream to it from host memory.
    """

    def __init__(
        self, pixels: Tensor | np.ndarray, labels: Tensor | np.ndarray, deep: bool = False
    ) -> None:
        self.deep = deep
        self.pixels = torch.as_tensor(pixels)
        self.labels = torch.as_tensor(labels).long()
        if self.pixels.dtype != self.dtype or self.pixels.ndim != 4:
            raise ValueError(
                f"pixels must be {'float32' if deep else 'uint8'} (N, H, W, C), "
                f"not {self.pixels.dtype} {tuple(self.pixels.shape)}"
            )
        if self.labels.shape != self.pixels.shape[:1]:
            raise ValueError(f"{len(self.pixels)} images have {self.labels.numel()} labels")
        _, height, width, channels = self.pixels.shape
        self.shape = (height, width, channels)

    def subset(self, indices: Tensor) -> "TensorImages":
        return TensorImages(self.pixels.index_select(0, indices), self.labels[indices], self.deep)

    def digests(self) -> np.ndarray:
        return pixel_digests(self.pixels.numpy()) if self.pixels.is_cpu else super().digests()

    def read(self, chunks: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
        if self.pixels.is_cpu and device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(device)
            if self.pixels.nbytes < DEVICE_MEMORY_SHARE * free:
                self.pixels = self.pixels.to(device)
        for indices in chunks:
            yield send(self.pixels.index_select(0, send(indices, self.pixels.device)), device)


def pixel_digest(pixels: np.ndarray) -> int:
    return int(pixel_digests(pixels[None])[0])


def pixel_digests(images: np.ndarray) -> np.ndarray:
    """The first 64 bits of the SHA-256 of each image's shape and values."""
    start, digests = hashlib.sha256(repr(images.shape[1:]).encode()), bytearray()
    for pixels in np.ascontiguousarray(images):
        digest = start.copy()
        digest.update(pixels)
        digests += digest.digest()[:8]
    return np.frombuffer(digests, ">i8").astype(np.int64)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device without waiting for the work that is queued there."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def stratified_choice(labels: Tensor, fraction: float, seed: int) -> Tensor:
    """Mark `fraction` of every class. A class with two or more members has some on both sides."""
    shuffled = torch.from_numpy(np.random.default_rng(seed).permutation(len(labels)))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    held = torch.zeros(len(labels), dtype=torch.bool)
    for members in by_class.split(labels.bincount().tolist()):
        held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    return held


def choice_with_copies(
    labels: np.ndarray, digests: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Mark `fraction` of the different images of every class, and all their copies."""
    distinct = np.sort(np.unique(digests, return_index=True)[1])
    chosen = stratified_choice(torch.from_numpy(labels[distinct]), fraction, seed)
    return np.isin(digests, digests[distinct[chosen.numpy()]])


def stratified_split(images: ImageSet, fraction: float, seed: int) -> tuple[ImageSet, ImageSet]:
    """Return the images that stay, and `fraction` of every class held out."""
    held = stratified_choice(images.labels, fraction, seed)
    return images.subset((~held).nonzero()[:, 0]), images.subset(held.nonzero()[:, 0])
