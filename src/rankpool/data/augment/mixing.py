"""Mixup, CutMix and random erasing, of normalised images (N, C, H, W) on their device.

All three work inside a box, which for mixup is the whole image. The boxes are drawn on the host,
so a GPU is never asked for a value.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rankpool.data.images import send

# Of an erased box, as in torchvision: its share of the image, and its height over its width.
ERASED_AREA = (0.02, 0.33)
ERASED_LOG_ASPECT = (np.log(0.3), np.log(3.3))
# For one batch, drawing costs as much as mixing.
BATCHES_DRAWN_TOGETHER = 16


def erase(images: Tensor, probability: float, rng: np.random.Generator) -> Tensor:
    """Fill a box with the normalisation's mean (Zhong et al., 2017). May change `images`."""
    chosen, size = np.flatnonzero(rng.random(len(images)) < probability), np.array(images.shape[2:])
    area = rng.uniform(*ERASED_AREA, (len(chosen), 1)) * size.prod()
    aspect = np.exp(rng.uniform(*ERASED_LOG_ASPECT, (len(chosen), 1)) * [1, -1])
    sides = np.sqrt(area * aspect).round().clip(1, size)
    starts = np.floor(rng.random(sides.shape) * (size - sides + 1))
    rows, columns = _boxes(images, starts, starts + sides, -1.0)
    values, places = _as_rows(images), send(torch.from_numpy(chosen), images.device)
    removed = values.index_select(0, places).mul_(rows).mul_(columns)
    return _as_images(values.index_add_(0, places, removed), images)


@dataclass
class Mixer:
    """Mixes each image with the one before it in its batch.

    Attributes:
        mixup: The alpha of a blend of whole images (Zhang et al., 2018), or 0.
        cutmix: The alpha of a pasted box (Yun et al., 2019), or 0. With both, an image is as
            likely to get the one as the other.
    """

    mixup: float
    cutmix: float
    classes: int
    rng: np.random.Generator

    def __call__(
        self, batches: Iterator[Tensor], labels: tuple[Tensor, ...]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each batch's mixed images, and labels (N, classes) that sum to 1."""
        for index, images in enumerate(batches):
            if index % BATCHES_DRAWN_TOGETHER == 0:
                drawn = self._draw(images, labels[index : index + BATCHES_DRAWN_TOGETHER])
            rows, columns, shares = next(drawn)
            values, mixed = _as_rows(images), rows * columns
            for own, other in (np.s_[1:, :-1], np.s_[:1, -1:]):  # as `roll`, without its copy
                torch.lerp(values[own], values[other], mixed[own], out=mixed[own])
            yield _as_images(mixed, images), shares

    def _draw(self, like: Tensor, labels: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, ...]]:
        """The boxes and the mixed labels of several batches."""
        counts, size, rng = [len(part) for part in labels], np.array(like.shape[2:]), self.rng
        cut = rng.random(sum(counts)) < (0.5 if self.mixup and self.cutmix else bool(self.cutmix))
        alphas = np.where(cut, self.cutmix, self.mixup)
        cut, shares = cut[:, None], rng.beta(alphas, alphas)[:, None]
        sides = (np.sqrt(shares) * size).round()
        corners = rng.integers(size, size=sides.shape) - sides // 2  # a box may reach over the edge
        starts = np.where(cut, corners.clip(0), 0)
        ends = np.where(cut, (corners + sides).clip(max=size), size)
        opacity = np.where(cut, 1.0, shares)
        taken = _sent(opacity * ((ends - starts) / size).prod(1, keepdims=True), like)
        own, other = (
            F.one_hot(torch.cat(parts), self.classes).to(like.dtype)
            for parts in (labels, [part.roll(1) for part in labels])
        )
        drawn = (*_boxes(like, starts, ends, opacity), own.lerp(other, taken))
        return zip(*(part.split(counts) for part in drawn), strict=True)


def _as_rows(images: Tensor) -> Tensor:
    """(N, H, W * C): whole rows of values vectorise where three channels would not."""
    return images.permute(0, 2, 3, 1).flatten(2)


def _as_images(values: Tensor, like: Tensor) -> Tensor:
    return values.unflatten(2, (-1, like.shape[1])).permute(0, 3, 1, 2)


def _boxes(like: Tensor, starts: np.ndarray, ends: np.ndarray, value: Any) -> tuple[Tensor, Tensor]:
    """Factors (n, H, 1) and (n, 1, W * C) of masks that hold `value` from `starts` to `ends`."""
    _, channels, height, width = like.shape
    rows, columns = (
        (starts[:, axis, None] <= places) & (places < ends[:, axis, None])
        for axis, places in enumerate([np.arange(height), np.arange(width).repeat(channels)])
    )
    return _sent(rows * value, like)[:, :, None], _sent(columns, like)[:, None]


def _sent(values: np.ndarray, like: Tensor) -> Tensor:
    return send(torch.from_numpy(values).to(like.dtype), like.device)
