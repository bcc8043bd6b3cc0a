"""Wrappers that give a swapped-in pool the borders or the layout of the module it replaces."""

import copy
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from rankpool.ops.geometry import Window, make_window
from rankpool.pooling.awp import AWPool2d
from rankpool.pooling.leaf import Leaf


class ZeroPadded(Leaf):
    """Zero-pad, then apply an unpadded pool: the borders of an average that counts its padding."""

    def __init__(self, pool: nn.Module, window: Window) -> None:
        super().__init__()
        self.pool = pool
        self.window = window

    def forward(self, x: Tensor) -> Tensor:
        # Cropping drops any window that would start in the trailing padding, as torch does.
        widths = self.window.pad_widths(x.shape[-self.window.dims :])
        limits = [pad for pad in reversed(self.window.padding) for _ in range(2)]
        return self.pool(F.pad(x, [min(pair) for pair in zip(widths, limits, strict=True)]))

    def extra_repr(self) -> str:
        return f"padding={self.window.padding}"


class SamePadded(Leaf):
    """TensorFlow's "same" borders, which depend on the input's size, around an unpadded 2d pool.

    Unless the padding counts as zeros, AWP sees short windows and other methods see the border
    cells repeated.
    """

    def __init__(self, pool: nn.Module, window: Window, zeros: bool) -> None:
        super().__init__()
        self.pool = pool
        self.window = window
        self.zeros = zeros

    def forward(self, x: Tensor) -> Tensor:
        kernel, stride = self.window.kernel_size, self.window.stride
        (rows, top, bottom), (columns, left, right) = (
            _same_padding(x.shape[axis], kernel[axis], stride[axis]) for axis in (-2, -1)
        )
        if self.zeros or not isinstance(self.pool, AWPool2d):
            mode = "constant" if self.zeros else "replicate"
            return self.pool(F.pad(x, (left, right, top, bottom), mode=mode))
        # ceil_mode supplies the extra trailing cell, except at stride 1: there, both ends get it
        # and the first output is dropped.
        skip_row = bottom - top if stride[0] == 1 else 0
        skip_column = right - left if stride[1] == 1 else 0
        window = make_window(2, kernel, stride, (top + skip_row, left + skip_column), 1, True)
        y = self.pool(x, window)
        return y[..., skip_row : skip_row + rows, skip_column : skip_column + columns]

    def extra_repr(self) -> str:
        return f"zeros={self.zeros}"


def _same_padding(length: int, kernel: int, stride: int) -> tuple[int, int, int]:
    count = (length + stride - 1) // stride
    total = max((count - 1) * stride + kernel - length, 0)
    return count, total // 2, total - total // 2


class Reshaped(Leaf):
    """A global 2d pool over the last `dims` axes, or over those before a last, channel axis."""

    def __init__(
        self, pool: nn.Module, dims: int, channels_last: bool = False, keepdim: bool = True
    ) -> None:
        super().__init__()
        self.pool = pool
        self.dims = dims
        self.channels_last = channels_last
        self.keepdim = keepdim

    def forward(self, x: Tensor) -> Tensor:
        if self.channels_last:
            x = x.movedim(-1, 1)
        maps = x if self.dims == 2 else x.flatten(-self.dims).unsqueeze(-1)
        y = self.pool(maps).flatten(-3)
        if not self.keepdim:
            return y
        y = y.reshape(*y.shape, *[1] * self.dims)
        return y.movedim(1, -1) if self.channels_last else y

    def extra_repr(self) -> str:
        return f"dims={self.dims}, channels_last={self.channels_last}, keepdim={self.keepdim}"


class PooledConv2d(nn.Conv2d):
    """A strided convolution made dense, with a pool that downsamples in its place.

    It takes over the convolution's parameters under the same names. A 1x1 convolution, such as a
    ResNet's shortcut, pools first, which costs a quarter as much.
    """

    pool: nn.Module

    @classmethod
    def around(cls, pool: nn.Module, conv: nn.Conv2d) -> "PooledConv2d":
        dense: Any = cls.__new__(cls)
        # Copies of the containers, so that `conv` itself does not gain the pool.
        vars(dense).update({name: _shallow(value) for name, value in vars(conv).items()})
        dense.stride = (1, 1)
        dense.pool = pool
        return dense

    def forward(self, x: Tensor) -> Tensor:
        if pools_first(self):
            return super().forward(self.pool(x))
        return self.pool(super().forward(x))


def pools_first(conv: nn.Conv2d) -> bool:
    """Whether `PooledConv2d` pools this convolution's input rather than its output."""
    return conv.kernel_size == (1, 1) and conv.padding in ((0, 0), "valid")


def _shallow(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, dict | set) else value
