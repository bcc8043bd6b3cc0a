"""Rank pooling in operators that ONNX has, for inference. It does not keep the order of ties."""

import itertools
import math

import torch
from torch import Tensor

from rankpool.ops import sorting
from rankpool.ops.geometry import Window, dense, is_channels_last, unfold
from rankpool.ops.stretch import stretch

MOST_NETWORK_CELLS = 16  # ONNX Runtime's TopK is slow on short rows


def rank_pool(x: Tensor, weights: Tensor, window: Window) -> Tensor:
    """The values of `reference.rank_pool`."""
    wide = x.to(weights.dtype)
    rank_weights = stretch(weights, _counts(x, window), window.cells)
    if isinstance(window.cells, int) and window.cells <= MOST_NETWORK_CELLS:
        ranked = sorting.sort(_cells(wide, window), _in_order)
        terms = [_weighted(value, rank_weights[..., rank]) for rank, value in enumerate(ranked)]
        out = sum(terms[1:], terms[0])
    else:
        cells = _unfold(wide, window)
        out = _weighted(cells.topk(window.cells).values, rank_weights).sum(-1)
        out = out.masked_fill(cells.isnan().any(-1), math.nan)  # TopK may lose a NaN
    return dense(out.to(x.dtype), is_channels_last(x))


def _unfold(x: Tensor, window: Window) -> Tensor:
    if isinstance(window.cells, int):
        return unfold(x, window, fill=-math.inf)
    # Only global pooling has a symbolic window, and unfolding would fix the size of its map.
    return x.reshape(*x.shape[:2], *[1] * window.dims, window.cells)


def _counts(x: Tensor, window: Window) -> Tensor:
    """The real cells of each window, in a shape that broadcasts to the output's."""
    if not (any(window.padding) or window.ceil_mode):
        return torch.full((1,) * window.dims, window.cells, dtype=torch.int64, device=x.device)
    size = x.shape[2:]
    counts = torch.ones((), dtype=torch.int64, device=x.device)
    for axis, windows in enumerate(window.output_size(size)):
        starts = torch.arange(windows, device=x.device) * window.stride[axis] - window.padding[axis]
        steps = torch.arange(window.kernel_size[axis], device=x.device) * window.dilation[axis]
        cells = starts.unsqueeze(1) + steps
        counts = counts.unsqueeze(-1) * ((cells >= 0) & (cells < size[axis])).sum(1)
    return counts


def _cells(x: Tensor, window: Window) -> list[Tensor]:
    """For each cell of a window, its value in all the windows."""
    windows = window.output_size(x.shape[2:])
    if any(window.padding) or window.ceil_mode:
        x = torch.nn.functional.pad(x, window.pad_widths(x.shape[2:]), value=-math.inf)
    axes = zip(window.kernel_size, window.stride, window.dilation, windows, strict=True)
    slices = [
        [slice(k * gap, k * gap + (count - 1) * stride + 1, stride) for k in range(kernel)]
        for kernel, stride, gap, count in axes
    ]
    return [x[cell] for cell in itertools.product([slice(None)], [slice(None)], *slices)]


def _in_order(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return torch.maximum(a, b), torch.minimum(a, b)


def _weighted(values: Tensor, weights: Tensor) -> Tensor:
    """The product, in which a zero weight ignores an infinite value."""
    limit = torch.where(weights == 0, weights, math.inf)
    return torch.minimum(torch.maximum(values, -limit), limit) * weights
