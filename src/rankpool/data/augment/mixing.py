"""Mixup, CutMix and random erasing, of normalised images (N, C, H, W) on their device.

All three work inside a box, which for mixup is the whole image. The boxes are drawn on the host,
so a GPU is never asked for a value.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rankpool.data.images import send

# Of an erased box, as in torchvision: its share of the image, and its height over its width.
ERASED_AREA = (0.02, 0.33)
ERASED_LOG_ASPECT = (np.log(0.3), np.log(3.3))


def erase(images: Tensor, probability: float, rng: np.random.Generator) -> Tensor:
    """Fill a box with the normalisation's mean (Zhong et al., 2017). May change `images`."""
    chosen, size = np.flatnonzero(rng.random(len(images)) < probability), np.array(images.shape[2:])
    area = rng.uniform(*ERASED_AREA, (len(chosen), 1)) * size.prod()
    aspect = np.exp(rng.uniform(*ERASED_LOG_ASPECT, (len(chosen), 1)) * [1, -1])
    sides = np.sqrt(area * aspect).round().clip(1, size)
    starts = np.floor(rng.random(sides.shape) * (size - sides + 1))
    pixels, places = images.permute(0, 2, 3, 1), send(torch.from_numpy(chosen), images.device)
    removed = _boxes(images, starts, starts + sides, -1.0).mul_(pixels.index_select(0, places))
    return pixels.index_add_(0, places, removed).permute(0, 3, 1, 2)


def mix(
    images: Tensor,
    labels: Tensor,
    classes: int,
    mixup: float,
    cutmix: float,
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    """Mix each image with the one before it, and return labels (N, classes) that sum to 1.

    Args:
        mixup: The alpha of a blend of whole images (Zhang et al., 2018), or 0.
        cutmix: The alpha of a pasted box (Yun et al., 2019), or 0. With both, an image is as
            likely to get the one as the other.
    """
    count, size = len(images), np.array(images.shape[2:])
    cut = rng.random(count) < (0.5 if mixup and cutmix else bool(cutmix))
    alphas = np.where(cut, cutmix, mixup)
    shares = rng.beta(alphas, alphas)
    sides = (np.sqrt(shares)[:, None] * size).round()
    corners = rng.integers(size, size=(count, 2)) - sides // 2  # a box may reach over the edge
    starts = np.where(cut[:, None], corners.clip(0), 0)
    ends = np.where(cut[:, None], (corners + sides).clip(max=size), size)
    opacity = np.where(cut, 1.0, shares)
    pixels, mixed = images.permute(0, 2, 3, 1), _boxes(images, starts, ends, opacity[:, None])
    for own, other in (np.s_[1:, :-1], np.s_[:1, -1:]):  # as with `roll`, without its copy
        torch.lerp(pixels[own], pixels[other], mixed[own], out=mixed[own])
    taken = _sent(opacity * ((ends - starts) / size).prod(1), images)
    labels = F.one_hot(labels, classes).to(images.dtype)
    return mixed.permute(0, 3, 1, 2), labels.lerp(labels.roll(1, 0), taken[:, None])


def _boxes(images: Tensor, starts: np.ndarray, ends: np.ndarray, value: Any) -> Tensor:
    """Masks (n, H, W, C) that are `value` (n, 1) from `starts` to `ends` (n, 2), and else 0."""
    _, channels, height, width = images.shape
    rows, columns = (
        (starts[:, axis, None] <= places) & (places < ends[:, axis, None])
        # Whole rows of values vectorise where three channels would not.
        for axis, places in enumerate([np.arange(height), np.arange(width).repeat(channels)])
    )
    masks = _sent(rows * value, images)[:, :, None] * _sent(columns, images)[:, None]
    return masks.unflatten(2, (width, channels))


def _sent(values: np.ndarray, like: Tensor) -> Tensor:
    return send(torch.from_numpy(values).to(like.dtype), like.device)
