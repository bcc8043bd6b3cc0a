"""How a problem is cut into tasks for the threads, and tasks into steps that fit a core's cache.

A task is some maps, some channels, and a strip of windows along the outermost spatial axis. The
cuts depend on the problem alone, so results are the same on any number of threads.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rankpool.ops.numba.any_window import LARGEST_BLOCK
from rankpool.ops.numba.simd import LANES
from rankpool.ops.problem import Problem

# Tuned with scripts/benchmark_layer.py on Zen 5, which has 1 MB of L2 cache per core.
STEP_ELEMENTS = 1 << 15  # of the input
LEAST_CHUNK_WORK = 1 << 11  # vectors of cells; less is not worth waking a thread for
MOST_CHUNKS = 256
THREAD_GAP_BYTES = 1 << 14  # or one core's prefetcher keeps taking the next core's buffers
WIDEST_SPACING = 4  # the largest stride at which a row's windows may be the lanes
FEW_CHANNELS = 4
LONG_ROW = LANES * 3 // 8  # windows
PREFETCH_ELEMENTS = 1024
WANTED_TASKS = 32  # maps are cut into strips until there are this many


class Axis(NamedTuple):
    size: int = 1
    windows: int = 1
    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    span: int = 1
    pitch: int = 1  # cells between neighbours in the input
    out_pitch: int = 1


class Shape(NamedTuple):
    """The input as the kernels see it, which may count channels as maps or the reverse."""

    maps: int
    channels: int
    area: int
    out_area: int
    depth: Axis
    height: Axis
    width: Axis
    outer: Axis  # the first of the three that is longer than one cell
    outer_index: int


class Cuts(NamedTuple):
    tasks: int
    chunks: int  # runs of tasks, each with its own totals for the weights' gradient
    maps: int  # per task, as are the next two
    lanes: int
    strip: int
    strips: int
    step: int  # windows along the outer axis
    halo: int  # earlier windows that reach into a strip's cells


class Method(NamedTuple):
    backward: int
    staged: int  # channels come first, so steps are transposed into buffers
    flat: int  # this and the next four are explained in `Variant`
    spacing: int
    bundle: int
    whole: int
    overlapping: int
    zeroes: int  # the input's gradient is not simply written, once per cell
    buffers_grads: int  # in every step, not only at a strip's ends
    has_order: int
    sets: int
    entries: int  # of one set's table
    pitch: int  # elements per cell, where the regions are pooled
    sums_pitch: int
    item_bytes: int
    sum_bytes: int


class Scratch(NamedTuple):
    """Where each buffer starts in a thread's memory, in bytes."""

    offsets: int
    ranked: int
    sums: int
    x: int
    order: int
    out: int
    grads: int
    gap: int
    end: int


class Plan(NamedTuple):
    shape: Shape
    cuts: Cuts
    method: Method
    scratch: Scratch


def make_plan(problem: Problem, backward: bool, unrolled: bool, has_order: bool) -> Plan:
    axes = _axes(problem)
    shared = problem.weight_sets == 1
    maps, channels, staged, spacing, bundle = _arrange(problem, axes, unrolled)
    overlapping = _overlap(axes) or bundle < spacing
    flat = spacing > 1 or (shared and not staged and axes[2].stride == 1 and channels % LANES > 0)
    outer_index = next((i for i in (0, 1) if axes[i].size > 1 or axes[i].windows > 1), 2)
    area, out_area = math.prod(problem.size), math.prod(problem.output_size)
    shape = Shape(maps, channels, area, out_area, *axes, axes[outer_index], outer_index)
    entries = len(problem.counts) * problem.window.cells
    cuts = _cut(shape, staged, backward, entries * problem.weight_sets)

    whole_vectors = _round_up(cuts.lanes, LANES)
    # Buffers are padded to whole vectors, unless that would blow a few long rows up.
    is_padded = staged and _step_cells(shape, cuts)[0] <= STEP_ELEMENTS
    pitch = whole_vectors if is_padded else cuts.lanes
    whole = (is_padded and shared) or (not flat and problem.channels % LANES == 0)
    item_bytes = problem.dtype.itemsize
    sum_bytes = max(item_bytes, 4)
    tiling = all(axis.dilation == 1 and _covers(axis) for axis in axes)
    method = Method(
        backward=backward,
        staged=staged,
        flat=flat,
        spacing=spacing,
        bundle=bundle,
        whole=whole,
        overlapping=overlapping,
        zeroes=overlapping or not tiling,
        buffers_grads=staged or (overlapping and item_bytes < sum_bytes),
        has_order=has_order,
        sets=problem.weight_sets,
        entries=entries,
        pitch=pitch,
        sums_pitch=LANES if shared else whole_vectors,
        item_bytes=item_bytes,
        sum_bytes=sum_bytes,
    )
    return Plan(shape, cuts, method, _lay_out(problem.window.cells, shape, cuts, method, unrolled))


def _lay_out(
    window_cells: int, shape: Shape, cuts: Cuts, method: Method, unrolled: bool
) -> Scratch:
    def room_for(cells: int) -> int:
        # Transposing works on whole squares of vectors, and so overruns.
        return ((cells + LANES) * method.pitch + LANES) * method.sum_bytes

    buffer, out_buffer = map(room_for, _step_cells(shape, cuts))
    grads = buffer if method.buffers_grads else 0
    if cuts.strips > 1 and cuts.halo and not method.buffers_grads:
        grads = room_for(_step_cells(shape, cuts._replace(step=cuts.halo))[0])
    lengths = Scratch(
        offsets=window_cells * 8,
        ranked=0 if unrolled else 3 * (window_cells + LARGEST_BLOCK) * LANES * method.sum_bytes,
        sums=method.entries * method.sums_pitch * method.sum_bytes if method.backward else 0,
        x=buffer if method.staged else 0,
        order=buffer if method.staged and method.has_order else 0,
        out=out_buffer if method.staged else 0,
        grads=grads if method.backward else 0,
        gap=THREAD_GAP_BYTES if cuts.chunks > 1 else 0,
        end=0,
    )
    return Scratch(*itertools.accumulate((_round_up(n, 64) for n in lengths[:-1]), initial=0))


def prefetch_offsets(plan: Plan) -> list[int]:
    """From a window, the elements that a window some way ahead is the first to cover."""
    shape, method = plan.shape, plan.method
    if method.staged:
        return []
    row = shape.height.stride * shape.height.pitch * method.pitch if shape.outer_index < 2 else 1
    steps = [
        [
            cell * axis.dilation * axis.pitch * method.pitch
            for cell in range(axis.kernel)[-axis.stride :]
        ]
        for axis in (shape.depth, shape.height, shape.width)
    ]
    if method.spacing > 1:
        steps[2] = list(range(0, method.spacing * LANES, LANES))
    return [_round_up(PREFETCH_ELEMENTS, row) + sum(cell) for cell in itertools.product(*steps)]


def _axes(problem: Problem) -> tuple[Axis, Axis, Axis]:
    window, size, windows = problem.window, problem.size, problem.output_size
    axes = [Axis(), Axis()]
    for i in range(window.dims):
        geometry = window.kernel_size, window.stride, window.padding, window.dilation, window.span
        pitches = math.prod(size[i + 1 :]), math.prod(windows[i + 1 :])
        axes.append(Axis._make([size[i], windows[i], *(field[i] for field in geometry), *pitches]))
    return axes[-3], axes[-2], axes[-1]


def _covers(axis: Axis) -> bool:
    reach = (axis.windows - 1) * axis.stride + axis.span - axis.padding
    return reach >= axis.size and (axis.span >= axis.stride or axis.windows == 1)


def _overlap(axes: Sequence[Axis]) -> bool:
    return any(axis.span > axis.stride and axis.windows > 1 for axis in axes)


def _arrange(
    problem: Problem, axes: Sequence[Axis], unrolled: bool
) -> tuple[int, int, bool, int, int]:
    """The maps and the channels, whether they are staged, and the lanes' spacing and bundle.

    The batch size has no say in this, so that a new one compiles nothing.
    """
    planes, width = problem.batch * problem.channels, axes[2]
    if problem.channels_last or math.prod(problem.size) == 1:
        return problem.batch, problem.channels, False, 1, 1
    if problem.weight_sets > 1:
        return problem.batch, problem.channels, True, 1, 1
    # Long rows can fill the lanes by themselves, which saves the transposing.
    if width.windows >= LONG_ROW and width.stride <= (WIDEST_SPACING if unrolled else 1):
        in_step = width.kernel == width.span == width.stride and not width.padding
        if in_step and width.windows * width.stride <= width.size and not _overlap(axes):
            return planes, 1, False, width.stride, width.stride
        if problem.channels <= FEW_CHANNELS:
            return planes, 1, False, width.stride, 1
    return 1, planes, True, 1, 1


def _cut(shape: Shape, staged: bool, backward: bool, table_size: int) -> Cuts:
    outer = shape.outer
    lanes = shape.channels
    if staged:  # small maps go several vectors at a time, within the L1 cache
        lanes = min(lanes, max(STEP_ELEMENTS // 8 // shape.area // LANES, 1) * LANES)
    width = _round_up(lanes, LANES) if staged else lanes
    maps = min(shape.maps, max(STEP_ELEMENTS // (shape.area * width), 1))
    groups = _divide_up(shape.maps, maps) * _divide_up(shape.channels, lanes)
    reach = (outer.span - 1) // outer.stride
    halo = min(reach, outer.windows) if backward else 0
    step = strip = outer.windows
    if maps == 1:
        step = STEP_ELEMENTS // (outer.stride * outer.pitch * width)
        step = min(max(step, 2 * reach if staged else halo, 1), outer.windows)
        # A strip repeats its halo, which is worth more if threads would otherwise be idle.
        most_strips = outer.windows // max((8 if groups > 3 else 4) * halo, step // 2, 1)
        # A power of two divides evenly among the usual numbers of threads.
        strips = 1 << max(min(most_strips, _divide_up(WANTED_TASKS, groups)), 1).bit_length() - 1
        strip = _divide_up(outer.windows, strips)
    strips = _divide_up(outer.windows, strip)
    cells = shape.depth.kernel * shape.height.kernel * shape.width.kernel
    work = shape.maps * _divide_up(shape.channels, LANES) * shape.out_area * cells
    # The chunks' totals should stay small beside the input.
    affordable = max(shape.maps * shape.channels * shape.area // 32, 1 << 16) // table_size
    chunks = max(min(groups * strips, MOST_CHUNKS, work // LEAST_CHUNK_WORK, max(affordable, 4)), 1)
    if chunks < groups * strips:
        chunks = 1 << chunks.bit_length() - 1
    return Cuts(groups * strips, chunks, maps, lanes, strip, strips, step, halo)


def _step_cells(shape: Shape, cuts: Cuts) -> tuple[int, int]:
    """The most cells that a step has, in the input and in the output."""
    outer = shape.outer
    rows = min(outer.size, cuts.step * outer.stride + outer.span)
    return cuts.maps * rows * outer.pitch, cuts.maps * cuts.step * outer.out_pitch


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(a: int, multiple: int) -> int:
    return _divide_up(a, multiple) * multiple
