"""What each thread runs: it walks its tasks step by step, and hands regions to their routines.

All addresses are plain integers here, so one compilation serves every window and dtype.

In the backward pass a strip owns the cells from its first window up to the next strip's first. It
begins by pooling again the halo of earlier windows that reach them, so no two tasks write to the
same cell. What a step adds to later cells is carried over to the next step.
"""

import functools
from typing import Any, NamedTuple

from numba.core import types

from rankpool.ops.geometry import count_real_cells
from rankpool.ops.numba.copies import Copy
from rankpool.ops.numba.plan import Axis, Plan
from rankpool.ops.numba.regions import Loop, Region
from rankpool.ops.numba.routines import block_type, compile_routine, invoke, read_block
from rankpool.ops.numba.simd import jit, move_bytes, words_at, zero_bytes
from rankpool.ops.numba.sums import Flush


class Call(NamedTuple):
    """The words that differ from call to call."""

    x: int
    order: int  # x itself, unless the plan has an order
    table: int  # (entries, sets)
    out: int  # its gradient, in the backward pass
    grad_x: int
    not_finite: int
    totals: int
    scratch: int
    workers: int


class Links(NamedTuple):
    """The addresses of the plan's routines and arrays."""

    by_count: int  # for each count of real cells, its routine and the start of its table row
    copy_in: int
    copy_out: int
    flush: int
    ahead: int
    passes: int
    pass_count: int


class Job(NamedTuple):
    call: Call
    plan: Plan
    links: Links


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


_JOB = block_type(Job)
_count_real_cells = jit(count_real_cells)


@functools.cache
def routine() -> Any:
    return compile_routine(_work, "", types.void(types.int64, types.int64, types.voidptr))


def _work(first_worker: int, stop_worker: int, block: Any) -> None:
    call, plan, links = read_block(block, _JOB)
    cuts, method = plan.cuts, plan.method
    scratch = call.scratch + first_worker * plan.scratch.end
    totals_bytes = method.backward * method.entries * method.sets * 8
    first_chunk = first_worker * cuts.chunks // call.workers
    for chunk in range(first_chunk, stop_worker * cuts.chunks // call.workers):
        totals = call.totals + chunk * totals_bytes
        zero_bytes(totals, totals_bytes)
        first_task = chunk * cuts.tasks // cuts.chunks
        for task in range(first_task, (chunk + 1) * cuts.tasks // cuts.chunks):
            _run_task(call, plan, links, task, scratch, totals)


@jit
def _run_task(call: Call, plan: Plan, links: Links, task: int, scratch: int, totals: int) -> None:
    shape, cuts, method, room = plan
    outer, pitch = shape.outer, method.pitch
    group, strip = divmod(task, cuts.strips)
    map_group, lane_group = divmod(group, (shape.channels + cuts.lanes - 1) // cuts.lanes)
    first_map, first_lane = map_group * cuts.maps, lane_group * cuts.lanes
    maps = min(cuts.maps, shape.maps - first_map)
    lanes = min(cuts.lanes, shape.channels - first_lane)
    first_plane = (first_map * shape.channels + first_lane) * method.item_bytes
    in_input, in_output = first_plane * shape.area, first_plane * shape.out_area
    tensor_cell = method.item_bytes * (1 if method.staged else pitch)  # bytes
    buffer_cell = method.sum_bytes * pitch
    sums, grads = scratch + room.sums, scratch + room.grads

    first_own = strip * cuts.strip
    last = min(first_own + cuts.strip, outer.windows)
    # The halo and the tail reach into other strips, so their gradients go through the buffer.
    tail = last - cuts.halo if last < outer.windows and not method.buffers_grads else last
    start, carried, carrier = max(first_own - cuts.halo, 0), 0, 0
    while start < last:
        is_halo = start < first_own
        stop = first_own if is_halo else min(start + cuts.step, tail if start < tail else last)
        low, complete, high = _cells_under(outer, start, stop)
        x, order = call.x + in_input, call.order + in_input
        out, grad_x = call.out + in_output, call.grad_x + in_input
        out_low, out_cells = start * outer.out_pitch, (stop - start) * outer.out_pitch
        out_copy = Copy(
            out + out_low * tensor_cell,
            scratch + room.out,
            maps,
            lanes,
            out_cells,
            shape.out_area,
            shape.channels,
            pitch,
        )
        extent = maps, lanes, high - low, shape.area, shape.channels, pitch
        if method.staged:
            invoke(links.copy_in, (x + low * tensor_cell, scratch + room.x, extent))
            x = scratch + room.x - low * buffer_cell
            if method.has_order:
                invoke(links.copy_in, (order + low * tensor_cell, scratch + room.order, extent))
            order = scratch + room.order - low * buffer_cell if method.has_order else x
            if method.backward:
                invoke(links.copy_in, out_copy)
            out = scratch + room.out - out_low * buffer_cell
        target, target_cell = grad_x, tensor_cell
        is_buffered = method.buffers_grads or is_halo or start >= tail
        if is_buffered:
            target, target_cell = grads - low * buffer_cell, buffer_cell
        if method.backward:
            zero_bytes(sums, method.entries * method.sums_pitch * method.sum_bytes)
            if method.zeroes:
                if carrier != target:
                    at = low * target_cell
                    move_bytes(target + at, carrier + at, carried * target_cell)
                fresh = (maps - 1) * shape.area + high - low - carried
                zero_bytes(target + (low + carried) * target_cell, fresh * target_cell)

        # A step is zeroed before it is pooled, so it is the next step's cells that are due.
        coming = grad_x
        if method.zeroes and not is_buffered:
            coming += ((maps - 1) * shape.area + high - low) * tensor_cell
        step = Step(start, stop, maps, first_lane, lanes, x, order, out, target, coming)
        _pool_step(call, plan, links, step, scratch)

        if method.backward and not is_halo:
            own_totals = totals + first_lane * 8 * (method.sets > 1)
            flush = Flush(sums, own_totals, method.entries, method.sums_pitch, method.sets, lanes)
            invoke(links.flush, flush)
            if is_buffered:
                extent = maps, lanes, complete - low, shape.area, shape.channels, pitch
                invoke(links.copy_out, (grad_x + low * tensor_cell, grads, extent))
        elif method.staged and not method.backward:
            invoke(links.copy_out, out_copy)
        start, carried, carrier = stop, high - complete, target


@jit
def _cells_under(axis: Axis, start: int, stop: int) -> tuple[int, int, int]:
    """Where the cells of some windows begin, where those of later windows do, and where they end."""
    low = max(start * axis.stride - axis.padding, 0)
    complete = axis.size
    if stop < axis.windows:
        complete = max(stop * axis.stride - axis.padding, 0)
    high = max(min((stop - 1) * axis.stride - axis.padding + axis.span, axis.size), complete)
    return low * axis.pitch, complete * axis.pitch, high * axis.pitch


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
def _pool_step(call: Call, plan: Plan, links: Links, step: Step, scratch: int) -> None:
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
    by_count = words_at(links.by_count)
    row = by_count[2 * cells + 1]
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
    invoke(by_count[2 * cells], region)
