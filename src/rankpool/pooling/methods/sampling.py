"""Methods that pick values or places at random while training."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rankpool.checks import check_count, check_flag, check_number
from rankpool.errors import InputError
from rankpool.ops.geometry import Size, is_channels_last
from rankpool.pooling.base import Pool2d
from rankpool.pooling.maxima import dense_maxima
from rankpool.pooling.methods.cells import Cells, total
from rankpool.pooling.methods.importance import ImportancePool2d
from rankpool.pooling.registry import register_pool


@register_pool("stochastic", source="Zeiler and Fergus 2013")
class StochasticPool2d(ImportancePool2d):
    """One value, drawn in proportion to its size; in evaluation, the expected value.

    Negative values are drawn only from a window with no positive one, and then uniformly.
    """

    def importance(self, x: Tensor) -> Tensor:
        return x

    def pool(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().pool(x)
        cells = Cells(x, self.window)
        values = cells.split(x)
        sizes = cells.mask([value.detach().clamp(min=1e-30) for value in values], 0.0)
        edges = list(itertools.accumulate(sizes))
        point = self.draw_per_window(x) * edges[-1]
        # As 0 or 1: whether the point lies beyond each cell. Floats multiply faster than masks.
        beyond: list[Any] = [1.0, *(point.clone().ge_(edge) for edge in edges[:-1]), 0.0]
        return total(value * (beyond[i] - beyond[i + 1]) for i, value in enumerate(values))


@register_pool("s3pool", source="Zhai et al. 2017")
class S3Pool2d(Pool2d):
    """Stride-1 max pooling, then randomly chosen rows and columns; in evaluation, their mean.

    Args:
        grid: The height and width of the bands that each keep a 1/stride share of their rows
            or columns. By default the stride; a larger grid distorts more.
    """

    def __init__(self, kernel_size: Size = 2, *, grid: int | None = None, **window: Any) -> None:
        super().__init__(kernel_size, **window)
        self.refuse_dilation("s3pool")
        self.grid = self.stride if grid is None else (check_count("grid", grid),) * 2
        if any(band % step for band, step in zip(self.grid, self.stride, strict=True)):
            raise InputError(
                f"'s3pool' needs a grid that the stride {self.stride} divides: {grid}."
            )

    def pool(self, x: Tensor) -> Tensor:
        counts = self.window.output_size(x.shape[2:])
        reach = [count * step for count, step in zip(counts, self.stride, strict=True)]
        maxima = dense_maxima(x, self.window, reach)
        if not self.training:
            return F.avg_pool2d(maxima, self.stride)
        rows, columns = (
            _draw_lines(count, step, band, x.device)
            for count, step, band in zip(counts, self.stride, self.grid, strict=True)
        )
        places = (rows[:, None] * reach[1] + columns).flatten()
        if is_channels_last(maxima):
            return maxima.flatten(2).mT.index_select(1, places).mT.unflatten(2, counts)
        return maxima.flatten(2).gather(2, places.expand(*x.shape[:2], -1)).unflatten(2, counts)


def _draw_lines(count: int, stride: int, band: int, device: torch.device) -> Tensor:
    """`count` increasing positions below count * stride, drawn without replacement in bands."""
    lines = torch.arange(count * stride, device=device)
    shuffled_within_bands = (lines // band + torch.rand(lines.shape, device=device) / 2).argsort()
    draws, per_band = lines[:count], band // stride
    return shuffled_within_bands[draws // per_band * band + draws % per_band].sort().values


@register_pool("fractional", source="Graham 2014")
class FractionalMaxPool2d(Pool2d):
    """Max over unevenly spaced random windows; in evaluation, fixed ones.

    Args:
        ratio: The output's side over the input's. By default the output has max pooling's shape.
        overlap: Use windows of `kernel_size + 1` where the map allows. Without this, a ratio of
            one half is plain max pooling.
    """

    def __init__(
        self,
        kernel_size: Size = 2,
        *,
        ratio: float | None = None,
        overlap: bool = True,
        **window: Any,
    ) -> None:
        super().__init__(kernel_size, **window)
        self.refuse_dilation("fractional")
        self.ratio = None if ratio is None else check_number("ratio", ratio, 0, 1)
        if ratio == 0:
            raise InputError("ratio must be above 0.")
        self.overlap = check_flag("overlap", overlap)

    def pool(self, x: Tensor) -> Tensor:
        if self.ratio is None:
            counts = self.window.output_size(x.shape[2:])
        else:  # the margin keeps 0.29 * 100 from rounding down to 28
            counts = tuple(max(math.floor(side * self.ratio + 1e-9), 1) for side in x.shape[2:])
        if any(self.padding):
            x = F.pad(x, [self.padding[1]] * 2 + [self.padding[0]] * 2, mode="replicate")
        kernel = [
            min(side + self.overlap, length - count + 1)
            for side, length, count in zip(self.kernel_size, x.shape[2:], counts, strict=True)
        ]
        if torch.compiler.is_exporting() and not self.training:
            return _fixed_fractional_max(x, kernel, counts)
        offsets = x.new_full((*x.shape[:2], 2), 0.5)
        if self.training:
            offsets.uniform_()
        return F.fractional_max_pool2d(x, kernel, counts, _random_samples=offsets)


def _fixed_fractional_max(x: Tensor, kernel: list[int], counts: tuple[int, ...]) -> Tensor:
    """torch's fractional max pooling at offsets of 0.5, in operators that ONNX has."""
    for axis, side, count in zip((2, 3), kernel, counts, strict=True):
        last = x.shape[axis] - side
        step = last / max(count - 1, 1)
        places = (torch.arange(count - 1, dtype=x.dtype, device=x.device) + 0.5) * step
        starts = F.pad(places.long() - int(step / 2), (0, 1), value=last)
        x = x.index_select(axis, (starts[:, None] + torch.arange(side, device=x.device)).flatten())
    return F.max_pool2d(x, kernel)
