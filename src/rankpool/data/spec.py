"""What a network needs to know about its data."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from rankpool.data.framing import Framing, Resize, Size, frame


@dataclass(frozen=True)
class DataSpec:
    """Image shape, normalisation and class names. Every checkpoint holds a copy.

    Attributes:
        height: Of the network's input, as is `width`.
        mean: Of each channel in the training split, for pixels scaled to 0..1.
        std: Likewise.
        classes: The name of each label. Few-shot data names the places in an episode.
        normalizes: False where other people's code prepares the images, in a way unknown to us.
        deep: Files of more than 8 bits keep their depth, and are not rounded to bytes. `mean` and
            `std` then bring whatever range the training split uses to the network's.
        black: The value that pads a crop, on the scale of `mean`.
        resize: How an image of another aspect ratio is made to fit.
        crop_fraction: The central share of each side that the network sees.
        stored: The size that images are held and augmented at, if `normalize` changes it.
    """

    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classes: tuple[str, ...]
    normalizes: bool = True
    deep: bool = False
    black: float = 0.0
    resize: Resize = "stretch"
    crop_fraction: float = 1.0
    stored: Size | None = None

    @classmethod
    def of_prepared(cls, images: Tensor, classes: tuple[str, ...]) -> "DataSpec":
        _, channels, height, width = images.shape
        return cls(height, width, (0.0,) * channels, (1.0,) * channels, classes, normalizes=False)

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one input to the network."""
        return self.channels, self.height, self.width

    @property
    def stored_shape(self) -> tuple[int, int, int]:
        """Of the pixels that `normalize` takes: height, width and channels."""
        height, width = self.stored or (self.height, self.width)
        return height, width, self.channels

    @property
    def framing(self) -> Framing:
        return Framing(self.shape[1:], self.resize, self.crop_fraction, self.stored_shape[:2])

    def framed(self, images: Tensor, white: float = 1) -> Tensor:
        """Bring stored images (N, C, H, W) to the network's size."""
        if not self.stored:
            return images
        return frame(images, self.shape[1:], self.resize, self.crop_fraction, white * self.black)

    def normalize(self, pixels: Tensor) -> Tensor:
        """Turn stored pixels (N, H, W, C) into the network's input: (N, C, H, W), channels last."""
        if self.stored:
            pixels = self.framed(pixels.permute(0, 3, 1, 2), 255).permute(0, 2, 3, 1).contiguous()
        offset, factor = _row_terms(self, pixels.shape[2], pixels.device)
        rows = pixels.flatten(2).to(torch.float32, copy=True).sub_(offset).mul_(factor)
        return rows.reshape(pixels.shape).permute(0, 3, 1, 2)


@lru_cache(maxsize=8)  # a copy to a GPU would wait for the work that is queued there
def _row_terms(spec: DataSpec, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Offsets and factors for a whole row of pixels, which vectorises where three would not."""
    terms = [[255 * mean for mean in spec.mean], [1 / (255 * std) for std in spec.std]]
    offset, factor = torch.tensor(terms, dtype=torch.float32).repeat(1, width).to(device)
    return offset, factor
