"""What each thread runs: it walks its tasks step by step, and moves data in and out of buffers.

All addresses are plain integers here, so one compilation serves every window and dtype.

In the backward pass a strip owns the cells from its first window up to the next strip's first. It
begins by pooling again the halo of earlier windows that reach them, so no two tasks write to the
same cell. What a step adds to later cells is carried over to the next step.
"""

import functools
from typing import Any, NamedTuple

from numba.core import types

from rankpool.ops.numba.copies import Copy
from rankpool.ops.numba.job import Call, Job, Links
from rankpool.ops.numba.plan import Axis, Plan
from rankpool.ops.numba.routines import block_type, compile_routine, invoke, read_block
from rankpool.ops.numba.simd import jit, move_bytes, zero_bytes
from rankpool.ops.numba.steps import Step, pool_step
from rankpool.ops.numba.sums import Flush

_JOB = block_type(Job)


class Group(NamedTuple):
    """The maps and channels of a task."""

    first_map: int
    maps: int
    first_lane: int
    lanes: int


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
    group, first_own, last = _locate(plan, task)
    _, maps, first_lane, lanes = group
    first_plane = (group.first_map * shape.channels + first_lane) * method.item_bytes
    in_input, in_output = first_plane * shape.area, first_plane * shape.out_area
    tensor_cell = method.item_bytes * (1 if method.staged else method.pitch)  # bytes
    buffer_cell = method.sum_bytes * method.pitch
    # The halo and the tail reach into other strips, so their gradients go through the buffer.
    tail = last - cuts.halo if last < shape.outer.windows and not method.buffers_grads else last

    start, carried, carrier = max(first_own - cuts.halo, 0), 0, 0
    while start < last:
        is_halo = start < first_own
        stop = first_own if is_halo else min(start + cuts.step, tail if start < tail else last)
        low, complete, high = _cells_under(shape.outer, start, stop)
        cells = low, high, shape.area
        out_cells = start * shape.outer.out_pitch, stop * shape.outer.out_pitch, shape.out_area
        x, order, out = call.x + in_input, call.order + in_input, call.out + in_output
        if method.staged:
            x = _copy(links.copy_in, plan, group, cells, x, scratch + room.x)
            if method.has_order:
                order = _copy(links.copy_in, plan, group, cells, order, scratch + room.order)
            else:
                order = x
            if method.backward:
                _copy(links.copy_in, plan, group, out_cells, out, scratch + room.out)
            out = scratch + room.out - out_cells[0] * buffer_cell

        grad_x = coming = call.grad_x + in_input
        is_buffered = method.buffers_grads or is_halo or start >= tail
        if is_buffered:
            grad_x = scratch + room.grads - low * buffer_cell
        if method.backward:
            zero_bytes(scratch + room.sums, method.entries * method.sums_pitch * method.sum_bytes)
        if method.backward and method.zeroes:
            cell = buffer_cell if is_buffered else tensor_cell
            if carrier != grad_x:
                move_bytes(grad_x + low * cell, carrier + low * cell, carried * cell)
            extent = (maps - 1) * shape.area + high - low
            zero_bytes(grad_x + (low + carried) * cell, (extent - carried) * cell)
            if not is_buffered:  # these cells are in the cache now, and the next step's are due
                coming += extent * cell

        step = Step(start, stop, maps, first_lane, lanes, x, order, out, grad_x, coming)
        pool_step(call, plan, links, step, scratch)

        if method.backward and not is_halo:
            own_totals = totals + first_lane * 8 * (method.sets > 1)
            sizes = method.entries, method.sums_pitch, method.sets, lanes
            invoke(links.flush, Flush(scratch + room.sums, own_totals, *sizes))
            if is_buffered:
                done, grads = (low, complete, shape.area), scratch + room.grads
                _copy(links.copy_out, plan, group, done, call.grad_x + in_input, grads)
        elif method.staged and not method.backward:
            _copy(links.copy_out, plan, group, out_cells, call.out + in_output, scratch + room.out)
        start, carried, carrier = stop, high - complete, grad_x


@jit
def _locate(plan: Plan, task: int) -> tuple[Group, int, int]:
    """A task's group, and the windows [first, stop) of its strip."""
    shape, cuts = plan.shape, plan.cuts
    group, strip = divmod(task, cuts.strips)
    map_group, lane_group = divmod(group, (shape.channels + cuts.lanes - 1) // cuts.lanes)
    first_map, first_lane = map_group * cuts.maps, lane_group * cuts.lanes
    maps = min(cuts.maps, shape.maps - first_map)
    lanes = min(cuts.lanes, shape.channels - first_lane)
    stop = min((strip + 1) * cuts.strip, shape.outer.windows)
    return Group(first_map, maps, first_lane, lanes), strip * cuts.strip, stop


@jit
def _copy(
    routine: int, plan: Plan, group: Group, cells: tuple[int, int, int], tensor: int, buffer: int
) -> int:
    """Copy the cells (low, high, area) of a group's maps. Returns the buffer's place for cell 0."""
    method, (low, high, area) = plan.method, cells
    tensor += low * method.item_bytes * (1 if method.staged else method.pitch)
    sizes = group.maps, group.lanes, high - low, area, plan.shape.channels, method.pitch
    invoke(routine, Copy(tensor, buffer, *sizes))
    return buffer - low * method.sum_bytes * method.pitch


@jit
def _cells_under(axis: Axis, start: int, stop: int) -> tuple[int, int, int]:
    """Where the cells of some windows begin, where later windows' do, and where they end."""
    low = max(start * axis.stride - axis.padding, 0)
    complete = axis.size
    if stop < axis.windows:
        complete = max(stop * axis.stride - axis.padding, 0)
    high = max(min((stop - 1) * axis.stride - axis.padding + axis.span, axis.size), complete)
    return low * axis.pitch, complete * axis.pitch, high * axis.pitch
