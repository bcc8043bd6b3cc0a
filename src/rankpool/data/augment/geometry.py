"""Crops, flips and turns of many images at once, on their device. Pixels are (N, H, W, C)."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor


def _draw(choices: int, pixels: Tensor, generator: Generator) -> Tensor:
    return torch.randint(choices, (len(pixels),), generator=generator, device=pixels.device)


def random_crop(pixels: Tensor, padding: int, generator: Generator, black: float = 0) -> Tensor:
    """Pad each image with black, and cut out its own window of the original size."""
    count, height, width, channels = pixels.shape
    top, left = (_draw(2 * padding + 1, pixels, generator) for _ in range(2))
    padded = F.pad(pixels, (0, 0, padding, padding, padding, padding), value=black)
    # Every row of a window is one contiguous run, so select runs rather than pixels.
    runs = padded.flatten().unfold(0, width * channels, channels)
    images = torch.arange(count, device=pixels.device)
    rows = (images * padded.shape[1] + top)[:, None] + torch.arange(height, device=pixels.device)
    starts = rows * padded.shape[2] + left[:, None]
    return runs.index_select(0, starts.flatten()).view(pixels.shape)


def random_flip(pixels: Tensor, generator: Generator) -> Tensor:
    flipped = _draw(2, pixels, generator).bool()
    return torch.where(flipped[:, None, None, None], pixels.flip(2), pixels)


def turn(pixels: Tensor, turns: Tensor) -> Tensor:
    """Turn each square image anticlockwise by its own number of quarter turns, 0 to 3."""
    options = torch.stack([pixels.rot90(quarter, (1, 2)) for quarter in range(4)], 1)
    return options.flatten(0, 1).index_select(
        0, 4 * torch.arange(len(pixels), device=pixels.device) + turns
    )


def random_turn(pixels: Tensor, generator: Generator) -> Tensor:
    return turn(pixels, _draw(4, pixels, generator))
