# mypy: disable-error-code="no-untyped-def, annotation-unchecked"
# ruff: noqa: RUF005 (Triton has no starred expressions)
"""What the kernels share: how work is cut into tiles, addressed and launched.

A tile is [positions, channels], where a position is an image and a point on a grid over it.
Channels-last tiles span many channels. Other tiles span one, so that neighbouring threads always
touch neighbouring memory. Sizes are run-time arguments that Triton is told not to specialise on,
so a new batch or image size does not compile again.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rankpool.ops.problem import Problem

SIZES = ("batch", "positions", "depth", "height", "width", "out_depth", "out_height", "out_width")

# Half of what int32 holds: the rest is room for masked lanes, which lie past the end.
MAX_INT32_EXTENT = 2**30


class Tiling(NamedTuple):
    """The compile-time description of a tile and of the windows in it."""

    positions: int
    channels: int
    channels_last: bool
    per_channel: bool
    wide: bool  # 64-bit indices
    dims: int
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


def batch_and_channels(problem: Problem) -> tuple[int, int]:
    """The two as kernels see them: planes that share their weights are one-channel images."""
    if problem.channels_last or problem.weight_sets > 1:
        return problem.batch, problem.channels
    return problem.batch * problem.channels, 1


def is_global(problem: Problem) -> bool:
    """Whether the only window is the whole map."""
    return problem.window.kernel_size == problem.size and not any(problem.window.padding)


def make_tiling(problem: Problem, windows: int) -> Tiling:
    """A tiling with this many windows, a power of two, to a tile."""
    window, channels = problem.window, 1
    if problem.channels_last:
        # As wide as leaves at most a quarter of the lanes idle.
        channels = min(64, windows)
        while channels > 4 and problem.channels / round_up(problem.channels, channels) < 0.75:
            channels //= 2
    padded_area = math.prod(map(operator.add, problem.size, window.padding))
    extent = max(problem.batch * problem.channels * padded_area, *window.span, *window.stride)
    return Tiling(
        positions=windows // channels,
        channels=channels,
        channels_last=problem.channels_last,
        per_channel=problem.weight_sets > 1,
        wide=extent > MAX_INT32_EXTENT,
        dims=window.dims,
        stride=window.stride,
        padding=window.padding,
        dilation=window.dilation,
    )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def three_axes(values: Sequence[int]) -> tuple[int, ...]:
    """Lead with ones. Kernels take three scalars, since Triton specialises on a tuple's entries."""
    return (1,) * (3 - len(values)) + tuple(values)


class Launch:
    """A kernel with all of its arguments but the leading ones, which change from call to call."""

    def __init__(self, kernel: Any, programs: int, warps: int, *arguments: object) -> None:
        self.kernel, self.grid, self.warps = kernel, (programs, 1, 1), warps
        self.arguments = arguments
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *leading: Tensor | int | None) -> None:
        # Triton's own look-up hashes every argument, and takes longer than a small kernel runs.
        # Of those that change, it specialises on no more than this.
        key = tuple([a.data_ptr() % 16 == 0 if isinstance(a, Tensor) else a for a in leading])
        if launch := self._compiled.get(key):
            launch(*leading, *self.arguments)
        elif compiled := self.kernel[self.grid](*leading, *self.arguments, num_warps=self.warps):
            self._compiled[key] = compiled[self.grid]  # the interpreter gives none


@triton.jit
def program_share(channels, TILE: tl.constexpr):
    """This program's group of positions, its block of channels, and the number of such blocks."""
    blocks = (channels + TILE.channels - 1) // TILE.channels
    program = tl.program_id(0).to(tl.int64 if TILE.wide else tl.int32)
    return program // blocks, program % blocks, blocks


@triton.jit
def spatial_axes(depth, height, width, TILE: tl.constexpr):
    """Undo `three_axes`, giving a tuple in the type of the indices."""
    INDEX: tl.constexpr = tl.int64 if TILE.wide else tl.int32
    return (depth.to(INDEX), height.to(INDEX), width.to(INDEX))[3 - TILE.dims :]


@triton.jit
def unravel(index, shape):
    """Split a row-major index into the quotient by the whole shape, and a coordinate per axis."""
    UNSIGNED: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32  # divides faster
    point = ()
    for axis in tl.static_range(len(shape) - 1, -1, -1):
        outer = (index.to(UNSIGNED) // shape[axis].to(UNSIGNED)).to(index.dtype)
        point = (index - outer * shape[axis],) + point
        index = outer
    return index, point


@triton.jit
def address(image, channel, point, shape, channels, TILE: tl.constexpr):
    """The offset of an element in a dense batch whose spatial size is `shape`."""
    offset = image if TILE.channels_last else image * channels + channel
    for axis in tl.static_range(len(point)):
        offset = offset * shape[axis] + point[axis]
    return offset * channels + channel if TILE.channels_last else offset


@triton.jit
def sum_positions(values, TILE: tl.constexpr):
    """Sum over the first axis, and over the second too if the channels share their weights."""
    total = tl.sum(values, 0)
    return total if TILE.per_channel else tl.sum(total, 0, keep_dims=True)


@triton.jit
def count_real(point, size, kernel, TILE: tl.constexpr):
    """How many cells of the window at this point of the output lie inside the map."""
    count = 1
    for axis in tl.static_range(len(point)):
        start = point[axis] * TILE.stride[axis] - TILE.padding[axis]
        first = (tl.maximum(-start, 0) + TILE.dilation[axis] - 1) // TILE.dilation[axis]
        stop = (size[axis] - start + TILE.dilation[axis] - 1) // TILE.dilation[axis]
        count *= (tl.minimum(stop, kernel[axis]) - first).to(tl.int32)
    return count


@triton.jit
def weight_set(table_ptr, channel, channels, TILE: tl.constexpr, entries):
    """Each channel's part of the table. Idle lanes get the last one's, so loads need no mask."""
    if TILE.per_channel:
        table_ptr += tl.minimum(channel, channels - 1).to(tl.int64) * entries
    return table_ptr


@triton.jit
def drop_ignored(value, weight):
    """An infinite value under a weight of exactly 0 counts as 0."""
    return tl.where(weight == 0, tl.where(tl.abs(value) == float("inf"), 0.0, value), value)
