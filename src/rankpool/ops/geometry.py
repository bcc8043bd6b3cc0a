"""Where pooling windows lie. The rules are those of torch's max pools, in 1, 2 and 3 dimensions."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rankpool.errors import InputError

Size = int | Sequence[int]


class Window(NamedTuple):
    """A sliding window, with one entry per spatial axis in each tuple. See `make_window`."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool

    @property
    def dims(self) -> int:
        """The number of spatial axes."""
        return len(self.kernel_size)

    @property
    def cells(self) -> int:
        """The number of cells in a full window."""
        return math.prod(self.kernel_size)

    @property
    def span(self) -> tuple[int, ...]:
        """The distance that a window covers on each axis, gaps of the dilation included."""
        return tuple((self.kernel_size[a] - 1) * self.dilation[a] + 1 for a in range(self.dims))

    def output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        """The number of windows along each axis of a map of this spatial size."""
        counts = []
        for axis, span in enumerate(self.span):
            stride, padding = self.stride[axis], self.padding[axis]
            last_start = size[axis] + 2 * padding - span
            if self.ceil_mode:
                # The last window may overhang, but must start before the trailing padding.
                last_start += min(stride - 1, span - padding - 1)
            if last_start < 0:
                raise InputError(
                    f"An input of size {tuple(size)} is too small for a window that spans "
                    f"{self.span} with padding {self.padding}."
                )
            counts.append(last_start // stride + 1)
        return tuple(counts)

    def pad_widths(self, size: Sequence[int]) -> list[int]:
        """The `pad` for `F.pad` after which the windows fit exactly. Negative entries crop."""
        widths: list[int] = []
        for axis, count in enumerate(self.output_size(size)):
            reach = (count - 1) * self.stride[axis] + self.span[axis]
            widths = [self.padding[axis], reach - self.padding[axis] - size[axis], *widths]
        return widths

    def cell_counts(self, size: Sequence[int]) -> tuple[int, ...]:
        """The numbers of real cells that the windows on a map of this size have, ascending."""
        counts = {1}
        for axis, windows in enumerate(self.output_size(size)):
            stride, padding = self.stride[axis], self.padding[axis]
            starts = range(-padding, windows * stride - padding, stride)
            border = padding // stride + 2  # the windows further in are all alike
            along_axis = {
                count_real_cells(start, size[axis], self.kernel_size[axis], self.dilation[axis])
                for start in (*starts[:border], *starts[-border:])
            }
            counts = {a * b for a in counts for b in along_axis}
        return tuple(sorted(counts))


def count_real_cells(start: int, size: int, kernel: int, dilation: int) -> int:
    """Along one axis, how many cells of the window that begins at `start` lie in [0, size)."""
    if start >= 0 and start + (kernel - 1) * dilation < size:
        return kernel
    first, stop = max(0, -(start // dilation)), min(kernel, -((start - size) // dilation))
    return max(0, stop - first)


def make_window(
    dims: int,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Window:
    """Check the arguments of a pooling layer and spell them out for `dims` axes."""
    kernel = _per_axis("kernel_size", kernel_size, dims, least=1)
    if stride is None or (isinstance(stride, (tuple, list)) and not stride):
        stride = kernel
    pads = _per_axis("padding", padding, dims, least=0)
    if any(2 * pads[axis] > kernel[axis] for axis in range(dims)):
        raise InputError(f"padding {pads} must be at most half of kernel_size {kernel}.")
    strides = _per_axis("stride", stride, dims, least=1)
    dilations = _per_axis("dilation", dilation, dims, least=1)
    return Window(kernel, strides, pads, dilations, bool(ceil_mode))


def whole_map(size: Sequence[int]) -> Window:
    """The single window of global pooling."""
    ones = (1,) * len(size)
    return Window(tuple(size), ones, (0,) * len(size), ones, False)


def check_input(x: Tensor, dims: int) -> None:
    """Refuse anything but (N, C, *spatial) or (C, *spatial), of which only N may be zero."""
    if x.dim() not in (dims + 1, dims + 2):
        axes = ("L", "H, W", "D, H, W")[dims - 1]
        raise InputError(
            f"{dims}d pooling takes (N, C, {axes}) or (C, {axes}), got shape {tuple(x.shape)}."
        )
    for length in x.shape[-dims - 1 :]:
        if length == 0:
            raise InputError(f"Only the batch may be empty, got shape {tuple(x.shape)}.")


def unfold(x: Tensor, window: Window, fill: float = 0.0) -> Tensor:
    """Copy out every window: (..., *spatial) to (..., *output_size, cells).

    The cells are in row-major order, and those outside the map hold `fill`.
    """
    first = x.dim() - window.dims
    x = torch.nn.functional.pad(x, window.pad_widths(x.shape[first:]), value=fill)
    for axis, span in enumerate(window.span):
        x = x.unfold(first + axis, span, window.stride[axis])[..., :: window.dilation[axis]]
    return x.flatten(-window.dims)


def real_mask(x: Tensor, window: Window) -> Tensor:
    """Which cells of `unfold(x, window)` lie inside the map: bool, (*output_size, cells)."""
    return unfold(torch.ones(x.shape[-window.dims :], device=x.device), window) > 0


def is_channels_last(x: Tensor) -> bool:
    """Whether the channels of a batch (N, C, *spatial) are its innermost axis in memory."""
    if x.is_contiguous() or x.shape[1] == 1 or x.stride(1) == 0:
        return False
    return all(x.shape[axis] == 1 or x.stride(1) < x.stride(axis) for axis in range(2, x.dim()))


def dense(x: Tensor, channels_last: bool) -> Tensor:
    """A batch (N, C, *spatial) without gaps in the given memory format, copied only if need be."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x.contiguous()


def _per_axis(name: str, value: Size, dims: int, least: int) -> tuple[int, ...]:
    entries = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(entries) not in (1, dims) or not all(_is_integer(entry) for entry in entries):
        raise InputError(f"{name} must be an integer or {dims} of them, got {value!r}.")
    numbers = tuple(operator.index(entry) for entry in entries)
    if min(numbers) < least:
        raise InputError(f"{name} must be at least {least}, got {value!r}.")
    return numbers * (dims // len(numbers))


def _is_integer(value: object) -> bool:
    return not isinstance(value, bool) and (isinstance(value, int) or hasattr(value, "__index__"))
