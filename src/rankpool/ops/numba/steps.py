"""Splits a step's windows into regions of like windows, and hands each to its routine."""

from typing import NamedTuple

from rankpool.ops.geometry import count_real_cells
from rankpool.ops.numba.job import Call, Links
from rankpool.ops.numba.plan import Axis, Plan
from rankpool.ops.numba.regions import Loop, Region
from rankpool.ops.numba.routines import invoke
from rankpool.ops.numba.simd import jit, words_at

_count_real_cells = jit(count_real_cells)


class Step(NamedTuple):
    """Some windows along the outer axis, and where their maps' cell 0 would be in memory."""

    start: int
    stop: int
    maps: int
    first_lane: int
    lanes: int
    x: int
    order: int
    out: int
    grad_x: int
    coming_grad_x: int


class Run(NamedTuple):
    """Neighbouring windows along one axis that have the same real cells. Distances are in cells."""

    stop: int
    loop: Loop
    first_cell: int
    first_out: int
    cells: int
    gap: int


@jit
def _next_run(axis: Axis, window: int, stop: int, pitch: int) -> Run:
    start = window * axis.stride - axis.padding
    cells = _count_real_cells(start, axis.size, axis.kernel, axis.dilation)
    if cells < axis.kernel:
        stop = window + 1
    elif (stop - 1) * axis.stride - axis.padding + axis.span > axis.size:
        stop = (axis.size + axis.padding - axis.span) // axis.stride + 1
    first = start if start >= 0 else start % axis.dilation
    loop = Loop(stop - window, axis.stride * axis.pitch * pitch, axis.out_pitch * pitch)
    gap = axis.dilation * axis.pitch
    return Run(stop, loop, first * axis.pitch, window * axis.out_pitch, cells, gap)


@jit
def pool_step(call: Call, plan: Plan, links: Links, step: Step, scratch: int) -> None:
    """Split a step's windows into regions, and pool each."""
    shape, pitch = plan.shape, plan.method.pitch
    own = step.start, step.stop
    d, d_stop = own if shape.outer_index == 0 else (0, shape.depth.windows)
    while d < d_stop:
        depth = _next_run(shape.depth, d, d_stop, pitch)
        h, h_stop = own if shape.outer_index == 1 else (0, shape.height.windows)
        while h < h_stop:
            height = _next_run(shape.height, h, h_stop, pitch)
            w, w_stop = own if shape.outer_index == 2 else (0, shape.width.windows)
            while w < w_stop:
                width = _next_run(shape.width, w, w_stop, pitch)
                _pool_region(call, plan, links, step, scratch, depth, height, width)
                w = width.stop
            h = height.stop
        d = depth.stop


@jit
def _pool_region(
    call: Call,
    plan: Plan,
    links: Links,
    step: Step,
    scratch: int,
    depth: Run,
    height: Run,
    width: Run,
) -> None:
    shape, _, method, room = plan
    offsets, cells = words_at(scratch + room.offsets), 0
    for d in range(depth.cells):
        for h in range(height.cells):
            for w in range(width.cells):
                offsets[cells] = (d * depth.gap + h * height.gap + w * width.gap) * method.pitch
                cells += 1
    lanes, along_width = step.lanes, width.loop
    if method.flat:
        lanes, along_width = lanes * along_width.windows, Loop(1, 1, 1)
    cell_bytes = method.pitch * (method.sum_bytes if method.staged else method.item_bytes)
    grad_bytes = method.pitch * (method.sum_bytes if method.buffers_grads else method.item_bytes)
    first = depth.first_cell + height.first_cell + width.first_cell
    by_count, at = words_at(links.by_count), 0
    while by_count[at] != cells:
        at += 3
    row = by_count[at + 2]
    region = Region(
        step.x + first * cell_bytes,
        step.order + first * cell_bytes,
        step.grad_x + first * grad_bytes,
        step.coming_grad_x + first * cell_bytes,
        step.out + (depth.first_out + height.first_out + width.first_out) * cell_bytes,
        lanes,
        Loop(step.maps, shape.area * method.pitch, shape.out_area * method.pitch),
        depth.loop,
        height.loop,
        along_width,
        links.ahead,
        cells,
        scratch + room.offsets,
        call.table + (row * method.sets + step.first_lane * (method.sets > 1)) * method.sum_bytes,
        method.sets,
        scratch + room.sums + row * method.sums_pitch * method.sum_bytes,
        method.sums_pitch,
        scratch + room.ranked,
        links.passes,
        links.pass_count,
        call.not_finite,
    )
    invoke(by_count[at + 1], region)
