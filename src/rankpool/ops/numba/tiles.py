"""Rank pooling for every geometry.

A task is one tile of windows in up to LANES maps. It stages the cells that the windows cover, pools
them, and copies the results out. In the backward pass a task owns the cells from its first window
up to the next tile's first, and pools again the halo of earlier windows that reach them. So no two
tasks write to the same cell, and the sums do not depend on the threads.
"""

from typing import Any, NamedTuple

from numba.core import types
from numba.extending import overload

from rankpool.ops.geometry import count_real_cells
from rankpool.ops.numba import sorting, table
from rankpool.ops.numba.simd import JIT_OPTIONS, LANES, advance, jit
from rankpool.ops.numba.staging import Extent, Group, stage, unstage
from rankpool.ops.numba.tile_plan import Axis, Plan

_count_real_cells = jit(count_real_cells)


class Part(NamedTuple):
    """A tile's share of one axis."""

    windows: Extent  # with the halo, if any
    first_own: int  # the first window after the halo
    cells: Extent  # under the windows
    own_cells: Extent


@jit
def forward(tensors: Any, plan: Plan, task: int, scratch: Any, totals: Any) -> None:
    group, depth, height, width = _begin(tensors, plan, task, scratch, 0)
    out = advance(scratch, plan.buffers.out)
    for d in range(depth.windows.start, depth.windows.stop):
        for h in range(height.windows.start, height.windows.stop):
            count, cell, window = _locate_row(plan, depth, height, width, d, h)
            for w in range(width.windows.start, width.windows.stop):
                row = plan.row_starts[count * _real_cells(plan.width, w)] * LANES
                _pool(plan, scratch, cell, row, advance(out, window), tensors.has_order)
                cell += plan.width.stride * LANES
                window += LANES
    unstage(out, (depth.windows, height.windows, width.windows), group, tensors.out)


@jit
def backward(tensors: Any, plan: Plan, task: int, scratch: Any, totals: Any) -> None:
    group, depth, height, width = _begin(tensors, plan, task, scratch, 1)
    grad_out, grads = advance(scratch, plan.buffers.out), advance(scratch, plan.buffers.grads)
    grad_weights = advance(scratch, plan.buffers.grad_weights)
    stage(tensors.out, group, (depth.windows, height.windows, width.windows), grad_out)
    for index in range(plan.depth.staged * plan.height.staged * plan.width.staged):
        table.clear(grads, index)
    for index in range(plan.entries + plan.cells):
        table.clear(grad_weights, index)
    for d in range(depth.windows.start, depth.windows.stop):
        for h in range(height.windows.start, height.windows.stop):
            count, cell, window = _locate_row(plan, depth, height, width, d, h)
            in_halo = d < depth.first_own or h < height.first_own
            for w in range(width.windows.start, width.windows.stop):
                row = plan.row_starts[count * _real_cells(plan.width, w)] * LANES
                grad_row = plan.entries * LANES if in_halo or w < width.first_own else row
                grad, sums = advance(grad_out, window), advance(grad_weights, grad_row)
                _unpool(plan, scratch, cell, row, grad, sums, tensors.has_order)
                cell += plan.width.stride * LANES
                window += LANES
    unstage(grads, (depth.own_cells, height.own_cells, width.own_cells), group, tensors.grad_x)
    if plan.sets == 1:
        table.add_shared_gradient(grad_weights, plan.entries, group.lanes, totals)
    else:
        first = group.map * group.cell + group.channel
        table.add_spread_gradient(grad_weights, plan.entries, plan.sets, first, group.lanes, totals)


@jit
def _begin(tensors: Any, plan: Plan, task: int, scratch: Any, with_halo: int) -> Any:
    """Find a task's lanes and tile, and stage its cells and weights."""
    rest, block = divmod(task, (plan.cell + LANES - 1) // LANES)
    rest, w = divmod(rest, plan.width.tiles)
    rest, h = divmod(rest, plan.height.tiles)
    rest, d = divmod(rest, plan.depth.tiles)
    if plan.cell == 1:
        group = Group(rest * LANES, 0, 1, min(LANES, plan.maps - rest * LANES))
    else:
        group = Group(rest, block * LANES, plan.cell, min(LANES, plan.cell - block * LANES))
    depth = _part(plan.depth, d, with_halo)
    height = _part(plan.height, h, with_halo)
    width = _part(plan.width, w, with_halo)
    box = depth.cells, height.cells, width.cells
    stage(tensors.order, group, box, advance(scratch, plan.buffers.keys))
    if tensors.has_order:
        stage(tensors.x, group, box, advance(scratch, plan.buffers.values))
    weights = advance(scratch, plan.buffers.weights)
    if plan.sets == 1:
        table.share_weights(tensors.table, plan.entries, weights)
    else:
        first = group.map * group.cell + group.channel
        table.spread_weights(tensors.table, plan.entries, plan.sets, first, weights)
    return group, depth, height, width


@jit
def _part(axis: Axis, tile: int, with_halo: int) -> Part:
    first_own = tile * axis.tile
    first = max(first_own - with_halo * axis.halo, 0)
    stop = min(first_own + axis.tile, axis.windows)
    origin = first * axis.stride - axis.padding
    reach = (stop - 1) * axis.stride - axis.padding + axis.span
    own_start = max(first_own * axis.stride - axis.padding, 0)
    own_stop = axis.size
    if stop < axis.windows:
        own_stop = min(stop * axis.stride - axis.padding, axis.size)
    return Part(
        Extent(first, stop, axis.windows, first, stop - first),
        first_own,
        Extent(origin, reach, axis.size, origin, axis.staged),
        Extent(own_start, own_stop, axis.size, origin, axis.staged),
    )


@jit
def _locate_row(plan: Plan, depth: Part, height: Part, width: Part, d: int, h: int) -> Any:
    """A row of windows: its real cells across depth and height, and its place in the buffers."""
    count = _real_cells(plan.depth, d) * _real_cells(plan.height, h)
    d, h = d - depth.windows.start, h - height.windows.start
    cell = (d * plan.depth.stride * plan.height.staged + h * plan.height.stride) * plan.width.staged
    window = (d * height.windows.staged + h) * width.windows.staged
    return count, cell * LANES, window * LANES


@jit
def _real_cells(axis: Axis, window: int) -> int:
    start = window * axis.stride - axis.padding
    return _count_real_cells(start, axis.size, axis.kernel, axis.dilation)


def _pool(plan: Any, scratch: Any, cell: Any, row: Any, out: Any, has_order: Any) -> None:
    """Pool the window that starts at `cell`, with the weights that start at `row`."""


def _unpool(
    plan: Any, scratch: Any, cell: Any, row: Any, grad: Any, sums: Any, has_order: Any
) -> None:
    """Add that window's gradients to the cells' buffer and to the weights' `sums`."""


def _is_unrolled(plan: types.NamedTuple) -> bool:
    return isinstance(plan[plan.fields.index("offsets")], types.UniTuple)


@overload(_pool, jit_options={**JIT_OPTIONS, "forceinline": True})
def _choose_pool(plan, scratch, cell, row, out, has_order):  # type: ignore[no-untyped-def]
    def small(plan, scratch, cell, row, out, has_order):
        keys = advance(scratch, plan.buffers.keys + cell)
        sorting.pool_small(keys, plan.offsets, advance(scratch, plan.buffers.weights + row), out)

    def large(plan, scratch, cell, row, out, has_order):
        ranked, _ = _rank(plan, scratch, cell, has_order, has_order)
        table.clear(out, 0)
        for rank in range(plan.cells):
            sorting.pool_rank(ranked, rank, advance(scratch, plan.buffers.weights + row), out)

    return small if _is_unrolled(plan) else large


@overload(_unpool, jit_options={**JIT_OPTIONS, "forceinline": True})
def _choose_unpool(plan, scratch, cell, row, grad, sums, has_order):  # type: ignore[no-untyped-def]
    def small(plan, scratch, cell, row, grad, sums, has_order):
        keys = advance(scratch, plan.buffers.keys + cell)
        weights = advance(scratch, plan.buffers.weights + row)
        grads = advance(scratch, plan.buffers.grads + cell)
        sorting.unpool_small(keys, plan.offsets, weights, grad, grads, sums)

    def large(plan, scratch, cell, row, grad, sums, has_order):
        ranked, origins = _rank(plan, scratch, cell, 1, has_order)
        weights = advance(scratch, plan.buffers.weights + row)
        grads = advance(scratch, plan.buffers.grads + cell)
        for rank in range(plan.cells):
            sorting.unpool_rank(ranked, origins, rank, weights, grad, grads, sums)

    return small if _is_unrolled(plan) else large


@jit
def _rank(plan: Plan, scratch: Any, cell: int, track: int, has_order: int) -> Any:
    ranked = advance(scratch, plan.buffers.ranked)
    origins = advance(scratch, plan.buffers.origins)
    keys = advance(scratch, plan.buffers.keys + cell)
    sorting.sort_large(keys, plan.offsets, plan, ranked, origins, track != 0)
    if has_order:
        for rank in range(plan.cells):
            sorting.take_rank(advance(scratch, plan.buffers.values + cell), origins, ranked, rank)
    return ranked, origins
