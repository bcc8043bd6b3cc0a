"""The definition of rank pooling in plain PyTorch. Every kernel answers to it."""

import math

import torch
from torch import Tensor

from rankpool.ops.geometry import Window, dense, is_channels_last, real_mask, unfold
from rankpool.ops.stretch import stretch


def rank_pool(x: Tensor, weights: Tensor, window: Window) -> Tensor:
    """Sort each window of x (N, C, *spatial), largest first, and sum it with weights ([C,] m)."""
    cells = unfold(x.to(weights.dtype), window, fill=-math.inf)  # (N, C, *output_size, n)
    real = real_mask(x, window)
    if any(window.padding) or window.ceil_mode:
        # Padding goes last, so that it loses its ties with a real -inf.
        real_first = real.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
        cells = cells.gather(-1, real_first.expand_as(cells))
    ranked = cells.sort(dim=-1, descending=True, stable=True).values
    rank_weights = stretch(weights, real.sum(-1), window.cells)  # ([C,] *output_size, n)
    ranked = ranked.masked_fill((rank_weights == 0) & ranked.isinf(), 0)
    return dense((ranked * rank_weights).sum(-1).to(x.dtype), is_channels_last(x))
