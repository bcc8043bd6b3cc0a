"""The geometry between images as they are held and a network's input."""

import math
from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]  # height and width
# How an image gets another aspect ratio: it loses its ends, gains black bars, or is distorted.
Resize = Literal["crop", "pad", "stretch"]


@dataclass(frozen=True)
class Framing:
    """What a run wants of its images. The data decides a size that is None.

    Attributes:
        size: Of the network's input.
        crop_fraction: The central share of each side that is kept, after resizing.
        stored: The size that images are held at.
    """

    size: Size | None = None
    resize: Resize = "stretch"
    crop_fraction: float = 1.0
    stored: Size | None = None


def before_crop(size: Size, crop_fraction: float) -> Size:
    """The size whose centre is `size`. It is rounded down, as timm's is."""
    height, width = (math.floor(side / crop_fraction + 1e-6) for side in size)
    return height, width


def scale_between(source: Size, target: Size, resize: Resize) -> float:
    """The factor at which an image just covers the target or, unless it is cropped, fits in it."""
    return (max if resize == "crop" else min)(target[0] / source[0], target[1] / source[1])


def scaled(size: Size, factor: float) -> Size:
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def frame(images: Tensor, size: Size, resize: Resize, crop_fraction: float, black: float) -> Tensor:
    """Bring images (N, C, H, W) to `size`. Bytes stay bytes unless they are scaled."""
    height, width = images.shape[2:]
    whole = before_crop(size, crop_fraction)
    factor = scale_between((height, width), whole, resize)
    inner = whole if resize == "stretch" else scaled((height, width), factor)
    if inner != (height, width):
        images = images if images.is_floating_point() else images.float()
        # With antialias this is Pillow's filter, and twice as fast when it enlarges.
        images = F.interpolate(images, inner, mode="bicubic", antialias=True)
    # A positive margin is cut off, and a negative one is filled.
    top, left = (round((have - want) / 2) for have, want in zip(inner, size, strict=True))
    if min(inner[0] - size[0], inner[1] - size[1]) >= 0:
        return images[:, :, top : top + size[0], left : left + size[1]]
    sides = (-left, size[1] - inner[1] + left, -top, size[0] - inner[0] + top)
    return F.pad(images, sides, value=black)
