"""How a problem is cut into tiles that fit a core's cache. `tiles` runs the plan."""

import math
from typing import Any, NamedTuple

import numpy as np

from rankpool.ops.numba.simd import LANES
from rankpool.ops.numba.sorting import merge_passes
from rankpool.ops.problem import Problem

TILE_CELLS = 2048  # three buffers of 64-byte cells then take under half of a 1 MB L2 cache
LONGEST_ROW = 256
MOST_UNROLLED_CELLS = 27


class Axis(NamedTuple):
    size: int = 1
    windows: int = 1
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    span: int = 1
    halo: int = 0  # earlier windows that reach into a tile's cells
    tile: int = 1  # windows per tile
    tiles: int = 1
    staged: int = 1  # cells that a tile's buffer holds


class Buffers(NamedTuple):
    """Where each buffer starts in a thread's scratch memory, in elements."""

    weights: int
    grad_weights: int
    keys: int
    values: int
    grads: int
    out: int
    ranked: int
    origins: int


class Plan(NamedTuple):
    """The input as (maps, depth, height, width, cell), where `cell` is 1 unless channels are last."""

    tasks: int
    scratch: int  # vectors
    maps: int
    cell: int
    sets: int
    cells: int
    entries: int  # of one set's table
    depth: Axis
    height: Axis
    width: Axis
    buffers: Buffers
    row_starts: Any  # of the table, by count of real cells
    offsets: Any  # of a window's cells in a buffer: a tuple if they are sorted in registers
    passes: Any
    pass_count: int


def make_plan(problem: Problem, has_order: bool) -> Plan:
    window = problem.window
    is_global = window.kernel_size == problem.size and not any(window.padding)
    if is_global and math.prod(problem.output_size) == 1 and set(window.dilation) == {1}:
        # One long row is quicker to stage, and the loops for it serve maps of every size.
        n = window.cells
        axes = [Axis(), Axis(), Axis(size=n, kernel=n, span=n, staged=n)]
    else:
        axes = _cut(problem)
    depth, height, width = axes
    steps = [np.arange(axis.kernel) * axis.dilation for axis in axes]
    offsets = np.ravel_multi_index(np.ix_(*steps), [axis.staged for axis in axes]).ravel()
    unrolled = window.cells <= MOST_UNROLLED_CELLS and not (is_global or has_order)

    entries = len(problem.counts) * window.cells
    row_starts = np.zeros(window.cells + 1, np.int64)
    row_starts[list(problem.counts)] = np.arange(0, entries, window.cells)
    staged = math.prod(axis.staged for axis in axes) + LANES  # transposed rows overrun
    lengths = Buffers(
        weights=entries,
        grad_weights=entries + window.cells,  # the last row takes what the halo must not add
        keys=staged,
        values=staged if has_order else 0,
        grads=staged,
        out=math.prod(min(axis.tile + axis.halo, axis.windows) for axis in axes) + LANES,
        ranked=window.cells,
        origins=window.cells,
    )
    cell = problem.channels if problem.channels_last else 1
    maps = problem.batch * problem.channels // cell
    groups = -(-maps // LANES) if cell == 1 else maps * -(-cell // LANES)
    passes = merge_passes(window.cells)
    return Plan(
        tasks=groups * depth.tiles * height.tiles * width.tiles,
        scratch=sum(lengths),
        maps=maps,
        cell=cell,
        sets=problem.weight_sets,
        cells=window.cells,
        entries=entries,
        depth=depth,
        height=height,
        width=width,
        buffers=Buffers(*(LANES * sum(lengths[:i]) for i in range(len(lengths)))),
        row_starts=row_starts,
        offsets=tuple(offsets.tolist()) if unrolled else offsets.astype(np.int64),
        passes=np.array(passes, np.int64),
        pass_count=len(passes),
    )


def _cut(problem: Problem) -> list[Axis]:
    """Three axes whose tiles stage about TILE_CELLS cells, in rows as long as can be."""
    window = problem.window
    axes: list[Axis] = []
    for index in reversed(range(window.dims)):
        size, windows = problem.size[index], problem.output_size[index]
        stride, span, padding = window.stride[index], window.span[index], window.padding[index]
        room = TILE_CELLS // math.prod(axis.staged for axis in axes)
        room //= math.prod(window.span[:index])
        if index:
            room = min(room, LONGEST_ROW)
        halo = (span - 1) // stride
        tiles = -(-windows // max(room // stride, 4 * halo, 1))
        tile = -(-windows // tiles)
        tiles = -(-windows // tile)
        # The backward pass also stages the cells between and after the windows, to zero them.
        after = size + padding - (windows - 1) * stride - span
        uncovered = max(after, stride - span if tiles > 1 else 0, 0)
        staged = (min(tile + halo, windows) - 1) * stride + span + uncovered
        kernel, dilation = window.kernel_size[index], window.dilation[index]
        axis = Axis(
            size, windows, kernel, stride, padding, dilation, span, halo, tile, tiles, staged
        )
        axes.insert(0, axis)
    return [Axis()] * (3 - window.dims) + axes
