"""2x2 windows at stride 2 with shared weights, pooled straight from the tensors.

They never overlap, so the tiles' buffers would only be a detour. A task is a band of output rows.
Lanes are channels in channels-last memory, and neighbouring windows otherwise.
"""

from typing import Any, NamedTuple

from rankpool.ops.numba import table
from rankpool.ops.numba.encoding import read, to_key, write
from rankpool.ops.numba.simd import (
    LANES,
    Pointer,
    Value,
    advance,
    deinterleave,
    interleave,
    jit,
    multiply_add,
    traced,
)
from rankpool.ops.numba.sorting import pool_in_registers, unpool_in_registers
from rankpool.ops.problem import Problem

TASK_ELEMENTS = 1 << 14  # of the input; enough to hide a task's set-up


class Plan(NamedTuple):
    """The input as (maps, height, width, cell), where `cell` is 1 unless channels are last."""

    rows: int  # of the output, over all maps
    band: int
    height: int
    width: int
    cell: int

    @property
    def tasks(self) -> int:
        return -(-self.rows // self.band)

    @property
    def scratch(self) -> int:
        return 8  # vectors: four weights and their gradients


def suits(problem: Problem) -> bool:
    window = problem.window
    plain = window.kernel_size == window.stride == (2, 2) and window.dilation == (1, 1)
    return (
        plain
        and not any(window.padding)
        and problem.table_shape == (1, 1, 4)
        and problem.counts == (4,)
    )


def make_plan(problem: Problem) -> Plan:
    height, width = problem.size
    cell = problem.channels if problem.channels_last else 1
    rows = problem.batch * problem.channels // cell * (height // 2)
    return Plan(rows, max(1, TASK_ELEMENTS // (2 * width * cell)), height, width, cell)


@jit
def forward(tensors: Any, plan: Any, task: int, scratch: Any, totals: Any) -> None:
    table.share_weights(tensors.table, 4, scratch)
    cell, pitch, windows = plan.cell, plan.width * plan.cell, plan.width // 2
    first = task * plan.band
    image, row = divmod(first, plan.height // 2)
    for out_row in range(first, min(first + plan.band, plan.rows)):
        x = advance(tensors.x, (image * plan.height + 2 * row) * pitch)
        out = advance(tensors.out, out_row * windows * cell)
        if cell == 1:
            for at in range(0, windows, LANES):
                _pool_neighbours(x, at, pitch, windows - at, scratch, out)
        else:
            for window in range(windows):
                for channel in range(0, cell, LANES):
                    at = window * cell
                    _pool_channels(x, at, channel, pitch, cell, scratch, out)
        row += 1
        if row == plan.height // 2:
            image, row = image + 1, 0


@jit
def backward(tensors: Any, plan: Any, task: int, scratch: Any, totals: Any) -> None:
    table.share_weights(tensors.table, 4, scratch)
    for rank in range(4):
        table.clear(scratch, 4 + rank)
    cell, pitch, windows = plan.cell, plan.width * plan.cell, plan.width // 2
    first = task * plan.band
    image, row = divmod(first, plan.height // 2)
    for out_row in range(first, min(first + plan.band, plan.rows)):
        top = (image * plan.height + 2 * row) * pitch
        x, grad_x = advance(tensors.x, top), advance(tensors.grad_x, top)
        grad_out = advance(tensors.out, out_row * windows * cell)
        if cell == 1:
            for at in range(0, windows, LANES):
                _unpool_neighbours(x, at, pitch, windows - at, scratch, grad_out, grad_x)
        else:
            for window in range(windows):
                for channel in range(0, cell, LANES):
                    at = window * cell
                    _unpool_channels(x, at, channel, pitch, cell, scratch, grad_out, grad_x)
        for at in range(2 * windows * cell, pitch):  # an odd last column is in no window
            grad_x[at] = grad_x[pitch + at] = 0
        row += 1
        if row == plan.height // 2:
            for at in range(plan.height % 2 * pitch):  # nor is an odd last row
                grad_x[2 * pitch + at] = 0
            image, row = image + 1, 0
    table.add_shared_gradient(advance(scratch, 4 * LANES), 4, LANES, totals)


def _unpool(cells: list[Value], scratch: Pointer, grad: Value) -> list[Value]:
    keys = [to_key(cell) for cell in cells]
    shares = unpool_in_registers(keys, scratch, grad, scratch + 4 * LANES)
    return [multiply_add(grad, share, 0) for share in shares]  # + 0 turns -0 into max pooling's +0


def _corners(at: Value, channel: Value, pitch: Value, cell: Value) -> list[Value]:
    first = at * 2 + channel
    return [first, first + cell, first + pitch, first + pitch + cell]


@traced
def _pool_channels(
    x: Pointer, at: Value, channel: Value, pitch: Value, cell: Value, weights: Pointer, out: Pointer
) -> None:
    count = cell - channel
    keys = [to_key(read(x + corner, count)) for corner in _corners(at, channel, pitch, cell)]
    write(out + at + channel, pool_in_registers(keys, weights), count)


@traced
def _unpool_channels(
    x: Pointer,
    at: Value,
    channel: Value,
    pitch: Value,
    cell: Value,
    scratch: Pointer,
    grad_out: Pointer,
    grad_x: Pointer,
) -> None:
    count, corners = cell - channel, _corners(at, channel, pitch, cell)
    cells = [read(x + corner, count) for corner in corners]
    grads = _unpool(cells, scratch, read(grad_out + at + channel, count))
    for corner, grad in zip(corners, grads, strict=True):
        write(grad_x + corner, grad, count)


def _read_neighbours(x: Pointer, pitch: Value, count: Value) -> list[Value]:
    cells: list[Value] = []
    for row in (x, x + pitch):
        cells += deinterleave(read(row, count * 2), read(row + LANES, count * 2 - LANES))
    return cells


@traced
def _pool_neighbours(
    x: Pointer, at: Value, pitch: Value, count: Value, weights: Pointer, out: Pointer
) -> None:
    keys = [to_key(cell) for cell in _read_neighbours(x + at * 2, pitch, count)]
    write(out + at, pool_in_registers(keys, weights), count)


@traced
def _unpool_neighbours(
    x: Pointer,
    at: Value,
    pitch: Value,
    count: Value,
    scratch: Pointer,
    grad_out: Pointer,
    grad_x: Pointer,
) -> None:
    grads = _unpool(_read_neighbours(x + at * 2, pitch, count), scratch, read(grad_out + at, count))
    for row, pair in ((grad_x + at * 2, grads[:2]), (grad_x + at * 2 + pitch, grads[2:])):
        left, right = interleave(*pair)
        write(row, left, count * 2)
        write(row + LANES, right, count * 2 - LANES)
