"""Max pooling, and its blends with the average, on the fused operator."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rankpool.ops import Window, rank_pool


def ranks(x: Tensor, window: Window) -> Tensor:
    """0, 1, ..., n - 1, on the device and in the dtype of the weights that will pool `x`.

    Fixed weights are made from these at each call: in a buffer, `model.half()` would round 1/3,
    and a model that is built on the meta device and then loaded would lack them.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    return torch.arange(window.cells, device=x.device, dtype=dtype)


def blend_weights(ratio: Tensor | float, x: Tensor, window: Window) -> Tensor:
    """The rank weights that give max pooling the share `ratio`: a scalar, or one per channel."""
    top = ranks(x, window).eq_(0)
    share = ratio.to(top.dtype).unsqueeze(-1) if isinstance(ratio, Tensor) else ratio
    return share * top + (1 - share) / window.cells


def blend(x: Tensor, window: Window, ratio: float) -> Tensor:
    """ratio * max + (1 - ratio) * avg."""
    return rank_pool(x, blend_weights(ratio, x, window), window)


def dense_maxima(x: Tensor, window: Window, counts: Sequence[int]) -> Tensor:
    """The maxima of the first `counts` undilated windows at stride 1, on or past the map's edge."""
    widths: list[int] = []
    for axis, count in enumerate(counts):
        before = window.padding[axis]
        after = count + window.kernel_size[axis] - 1 - before - x.shape[2 + axis]
        widths = [before, after, *widths]
    if any(width != 0 for width in widths):
        x = F.pad(x, widths, mode="replicate")  # repeats change no maximum
    return blend(x, window._replace(stride=(1, 1), padding=(0, 0)), 1.0)
