"""The fixed pattern of loads and comparisons that the unrolled kernels are compiled from."""

import functools
import itertools
from typing import NamedTuple

from rankpool.ops.geometry import Window
from rankpool.ops.sorting import merge_passes

Point = tuple[int, ...]


class Stencil(NamedTuple):
    """The cells that a thread loads, relative to the corner of its patch, and their roles."""

    kernel: Point
    repeat: Point  # how many windows the thread owns along each axis
    owned: tuple[Point, ...]  # those windows, relative to the first
    cells: tuple[Point, ...]  # row-major, which is the order of ties
    shifts: tuple[Point, ...]  # the same, followed by the other windows that touch the patch
    members: tuple[tuple[int, ...], ...]  # for each window, its cells
    network: tuple[tuple[int, int], ...]  # comparators that sort a window
    patch: tuple[int, ...]  # the cells whose gradient the thread writes
    covers: tuple[tuple[bool, ...], ...]  # for each of those, which windows hold it
    rivals: tuple[tuple[bool, ...], ...]  # and which other cells share a window with it


@functools.lru_cache(maxsize=256)
def make_stencil(window: Window, with_patch: bool) -> Stencil:
    """A thread's own windows alone, or its patch with every window that touches it."""
    axes, stride = range(window.dims), window.stride
    taps = [
        range(-window.padding[a], window.span[a] - window.padding[a], window.dilation[a])
        for a in axes
    ]
    # Two 3x3 windows, one above the other, share loads and index arithmetic. For sm_90 that saves
    # 15 to 25% of the instructions; four save little more, and take too long to compile.
    stacked = window.kernel_size == (3, 3) and window.dilation[0] == 1 and max(stride) <= 2
    repeat = (2, 1) if stacked else (1,) * window.dims

    owned = tuple(itertools.product(*map(range, repeat)))
    shifts, patch = list(owned), []
    if with_patch:
        patch = list(itertools.product(*(range(repeat[a] * stride[a]) for a in axes)))
        touching = (
            {i - tap // stride[a] for tap in taps[a] for i in range(repeat[a])} for a in axes
        )
        shifts += sorted(set(itertools.product(*touching)) - set(shifts))
    windows = [
        list(itertools.product(*([tap + shift[a] * stride[a] for tap in taps[a]] for a in axes)))
        for shift in shifts
    ]
    cells = sorted(set(patch).union(*windows))
    rivals = [{c for held in windows if own in held for c in held} - {own} for own in patch]
    return Stencil(
        kernel=window.kernel_size,
        repeat=repeat,
        owned=owned,
        cells=tuple(cells),
        shifts=tuple(shifts),
        members=tuple(tuple(map(cells.index, held)) for held in windows),
        network=tuple(
            (i, i + distance)
            for bit, match, distance in merge_passes(window.cells)
            for i in range(window.cells - distance)
            if i & bit == match
        ),
        patch=tuple(map(cells.index, patch)),
        covers=tuple(tuple(own in held for held in windows) for own in patch),
        rivals=tuple(tuple(cell in others for cell in cells) for others in rivals),
    )
