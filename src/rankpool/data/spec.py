"""What a network needs to know about its data."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class DataSpec:
    """Image shape, normalisation and class names. Every checkpoint holds a copy.

    Attributes:
        mean: Of each channel in the training split, for pixels scaled to 0..1.
        std: Likewise.
        classes: The name of each label. Few-shot data names the places in an episode.
        normalizes: False where other people's code prepares the images, in a way unknown to us.
        deep: Files of more than 8 bits keep their depth, and are not rounded to bytes. `mean` and
            `std` then bring whatever range the training split uses to the network's.
        black: The value that pads a crop, on the scale of `mean`.
    """

    height: int
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classes: tuple[str, ...]
    normalizes: bool = True
    deep: bool = False
    black: float = 0.0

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

    def normalize(self, pixels: Tensor) -> Tensor:
        """Turn pixels (N, H, W, C) into the network's input: (N, C, H, W), channels last."""
        offset, factor = _row_terms(self, pixels.shape[2], pixels.device)
        rows = pixels.flatten(2).to(torch.float32, copy=True).sub_(offset).mul_(factor)
        return rows.reshape(pixels.shape).permute(0, 3, 1, 2)


@lru_cache(maxsize=8)  # a copy to a GPU would wait for the work that is queued there
def _row_terms(spec: DataSpec, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Offsets and factors for a whole row of pixels, which vectorises where three would not."""
    terms = [[255 * mean for mean in spec.mean], [1 / (255 * std) for std in spec.std]]
    offset, factor = torch.tensor(terms, dtype=torch.float32).repeat(1, width).to(device)
    return offset, factor
