"""Anti-aliased max pooling."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rankpool.checks import check_count
from rankpool.ops.geometry import Size
from rankpool.pooling.base import Pool2d, correlate
from rankpool.pooling.maxima import dense_maxima
from rankpool.pooling.registry import register_pool


@register_pool("blur", source="Zhang 2019")
class BlurPool2d(Pool2d):
    """Stride-1 max pooling, then a strided binomial blur.

    With `kernel_size=1` and a stride, it is the blur alone.

    Args:
        taps: The blur's side. Borders are reflected, or repeated on a map too small for that.
    """

    def __init__(self, kernel_size: Size = 2, *, taps: int = 4, **window: Any) -> None:
        super().__init__(kernel_size, **window)
        self.refuse_dilation("blur")
        self.taps = check_count("taps", taps)

    def pool(self, x: Tensor) -> Tensor:
        counts = self.window.output_size(x.shape[2:])
        dense_counts = [
            max(length + 2 * pad - side + 1, 1)  # ceil_mode admits a map smaller than the window
            for length, pad, side in zip(x.shape[2:], self.padding, self.kernel_size, strict=True)
        ]
        maxima = dense_maxima(x, self.window, dense_counts)
        before = (self.taps - 1) // 2
        widths: list[int] = []
        reflect = True
        for count, step, length in zip(counts, self.stride, maxima.shape[2:], strict=True):
            after = max((count - 1) * step + self.taps - before - length, 0)
            widths = [before, after, *widths]
            reflect = reflect and max(before, after) < length
        padded = F.pad(maxima, widths, mode="reflect" if reflect else "replicate")
        shares = [math.comb(self.taps - 1, j) / 2 ** (self.taps - 1) for j in range(self.taps)]
        line = torch.stack([x.new_full((), share) for share in shares])  # `ranks` says why here
        return correlate(padded, line.outer(line), self.stride)[..., : counts[0], : counts[1]]
