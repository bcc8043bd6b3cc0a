# mypy: disable-error-code="no-untyped-def, assignment"
"""Kernels for large windows: a tile is [positions, channels, slots], sorted along the slots.

The slots are the window's cells, filled up to a power of two, and only that power is compiled in.
Backward sorts each cell's offset along with its value, and writes the gradient there. Windows
that overlap take turns, in launches whose windows are disjoint, so no atomics are needed.
"""

import itertools
import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankpool.ops.problem import Problem
from rankpool.ops.triton.tiles import (
    SIZES,
    Launch,
    Tiling,
    address,
    batch_and_channels,
    ceil_div,
    count_real,
    drop_ignored,
    is_global,
    make_tiling,
    program_share,
    spatial_axes,
    sum_positions,
    three_axes,
    unravel,
    weight_set,
)

MAX_CELLS = 4096  # about what the registers of one thread block hold
MAX_COUNTS = 128  # each is a kernel argument
MAX_PARTIAL_SUMS = 2**22
FORWARD_PROGRAMS = 2**16
BACKWARD_PROGRAMS = 2**12  # fewer, since each has partial sums of its own
RUN_TIME = (*SIZES, "kernel_depth", "kernel_height", "kernel_width", "rows", "groups")


def suits(problem: Problem) -> bool:
    return problem.window.cells <= MAX_CELLS and len(problem.counts) <= MAX_COUNTS


def plan_forward(problem: Problem) -> Callable[..., None]:
    tiling, bits, warps = _shape(problem)
    batch, channels = batch_and_channels(problem)
    tiles = ceil_div(batch * math.prod(problem.output_size), tiling.positions)
    blocks = ceil_div(channels, tiling.channels)
    groups = min(tiles, ceil_div(FORWARD_PROGRAMS, blocks))
    return Launch(_forward, groups * blocks, warps, *_geometry(problem), groups, tiling, bits)


def plan_backward(problem: Problem) -> Callable[..., None]:
    tiling, bits, warps = _shape(problem)
    batch, channels = batch_and_channels(problem)
    window, out_size = problem.window, problem.output_size
    periods = list(map(_period, window.kernel_size, window.stride, window.dilation, out_size))
    turns = math.prod(periods)
    tiles = ceil_div(batch * math.prod(map(ceil_div, out_size, periods)), tiling.positions)
    blocks = ceil_div(channels, tiling.channels)
    parts_per_group = 1 if tiling.per_channel else blocks
    affordable = MAX_PARTIAL_SUMS // (parts_per_group * math.prod(problem.table_shape))
    groups = max(1, min(tiles, affordable, ceil_div(BACKWARD_PROGRAMS, blocks)))
    arguments = (*_geometry(problem), groups, *three_axes(periods), tiling, bits, turns > 1)
    launch = Launch(_backward, groups * blocks, warps, *arguments)
    writes_every_cell = is_global(problem)

    def run(
        x: Tensor,
        order: Tensor | None,
        table: Tensor,
        grad_out: Tensor,
        grad_x: Tensor,
        grad_table: Tensor,
    ) -> None:
        partial_sums = table.new_zeros(groups * parts_per_group, *grad_table.shape)
        total = grad_x
        if turns > 1 and grad_x.dtype != table.dtype:
            total = torch.zeros_like(grad_x, dtype=table.dtype)
        elif not writes_every_cell:
            total.zero_()
        for turn in range(turns):
            launch(x, order, table, grad_out, total, partial_sums, turn)
        if total is not grad_x:
            grad_x.copy_(total)
        torch.sum(partial_sums, 0, out=grad_table)

    return run


def _shape(problem: Problem) -> tuple[Tiling, int, int]:
    """The tiling, the base-2 logarithm of the slots, and the warps of a program."""
    bits = max(2, (problem.window.cells - 1).bit_length())
    # Up to 512 slots, one warp sorts with no barriers. A thread holds 8 or 16 slots.
    warps = 1 if bits <= 9 else min(16, 1 << (bits - 8))
    tiling = make_tiling(problem, max(1, 256 >> bits))
    if is_global(problem):  # its stride means nothing, so keep it from causing a compilation
        tiling = tiling._replace(stride=(1,) * tiling.dims)
    return tiling, bits, warps


def _geometry(problem: Problem) -> tuple[object, ...]:
    # Triton compiles anew for a tuple's length, and for entries that are 1 or multiples of 16.
    # So the counts travel as odd numbers from 3 up, filled to one of a few lengths.
    thresholds = [2 * count + 3 for count in problem.counts[:-1]]
    while len(thresholds) not in (0, 8, 32, MAX_COUNTS):
        thresholds.append(4 * MAX_CELLS + 1)
    batch, channels = batch_and_channels(problem)
    sizes = (problem.size, problem.output_size, problem.window.kernel_size)
    axes = itertools.chain(*map(three_axes, sizes))
    return channels, batch, *axes, len(problem.counts), tuple(thresholds)


def _period(kernel: int, stride: int, dilation: int, windows: int) -> int:
    """The least step at which an axis's windows share no cell."""
    gaps = [k * dilation // stride for k in range(1, kernel) if k * dilation % stride == 0]
    steps = (step for step in range(1, windows) if all(gap % step for gap in gaps))
    return next(steps, windows)


@triton.jit(do_not_specialize=RUN_TIME)
def _forward(
    x_ptr, order_ptr, table_ptr, out_ptr,
    channels, batch, depth, height, width, out_depth, out_height, out_width,
    kernel_depth, kernel_height, kernel_width, rows, thresholds, groups,
    TILE: tl.constexpr, BITS: tl.constexpr,
):  # fmt: skip
    size = spatial_axes(depth, height, width, TILE)
    out_size = spatial_axes(out_depth, out_height, out_width, TILE)
    kernel = spatial_axes(kernel_depth, kernel_height, kernel_width, TILE)
    cells = kernel_depth * kernel_height * kernel_width
    group, block, _ = program_share(channels, TILE)
    channel = block * TILE.channels + tl.arange(0, TILE.channels)[None, :, None]
    weights_ptr = weight_set(table_ptr, channel, channels, TILE, rows * cells)

    positions = batch.to(group.dtype)
    for axis in tl.static_range(len(size)):
        positions *= out_size[axis]
    start = group * TILE.positions
    while start < positions:
        position = start + tl.arange(0, TILE.positions)[:, None, None]
        start += groups * TILE.positions
        live = (position < positions) & (channel < channels)
        image, point = unravel(position, out_size)
        ranked, _offset, _real = _ranked_window(
            x_ptr, order_ptr, live, image, channel, point, size, kernel, channels,
            TILE, BITS, table_ptr.dtype.element_ty, order_ptr is not None,
        )  # fmt: skip
        _row, weights = _row_and_weights(
            weights_ptr, point, size, kernel, cells, thresholds, TILE, BITS
        )
        total = tl.sum(drop_ignored(ranked, weights) * weights, 2, keep_dims=True)
        tl.store(out_ptr + address(image, channel, point, out_size, channels, TILE), total, live)


@triton.jit(do_not_specialize=(*RUN_TIME, "turn", "period_depth", "period_height", "period_width"))
def _backward(
    x_ptr, order_ptr, table_ptr, grad_out_ptr, grad_x_ptr, partial_ptr, turn,
    channels, batch, depth, height, width, out_depth, out_height, out_width,
    kernel_depth, kernel_height, kernel_width, rows, thresholds, groups,
    period_depth, period_height, period_width,
    TILE: tl.constexpr, BITS: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    REAL: tl.constexpr = table_ptr.dtype.element_ty
    size = spatial_axes(depth, height, width, TILE)
    out_size = spatial_axes(out_depth, out_height, out_width, TILE)
    kernel = spatial_axes(kernel_depth, kernel_height, kernel_width, TILE)
    period = spatial_axes(period_depth, period_height, period_width, TILE)
    cells = kernel_depth * kernel_height * kernel_width
    group, block, blocks = program_share(channels, TILE)
    channel = block * TILE.channels + tl.arange(0, TILE.channels)[None, :, None]
    weights_ptr = weight_set(table_ptr, channel, channels, TILE, rows * cells)
    rank = _ranks(BITS)
    if TILE.per_channel:
        part, wanted = group * channels + channel, (rank < cells) & (channel < channels)
    else:
        part, wanted = group * blocks + block, rank < cells
    partial_ptr += part.to(tl.int64) * (rows * cells) + rank

    _, first = unravel(turn.to(group.dtype), period)
    grid, positions = (), batch.to(group.dtype)
    for axis in tl.static_range(len(size)):
        grid += ((out_size[axis] - first[axis] + period[axis] - 1) // period[axis],)
        positions *= grid[axis]
    start = group * TILE.positions
    while start < positions:
        position = start + tl.arange(0, TILE.positions)[:, None, None]
        start += groups * TILE.positions
        live = (position < positions) & (channel < channels)
        image, index = unravel(position, grid)
        point = ()
        for axis in tl.static_range(len(size)):
            point += (first[axis] + index[axis] * period[axis],)
        ranked, offset, real = _ranked_window(
            x_ptr, order_ptr, live, image, channel, point, size, kernel, channels,
            TILE, BITS, REAL, True,
        )  # fmt: skip
        row, weights = _row_and_weights(
            weights_ptr, point, size, kernel, cells, thresholds, TILE, BITS
        )
        grad_out_offset = address(image, channel, point, out_size, channels, TILE)
        grad_out = tl.load(grad_out_ptr + grad_out_offset, live, 0.0).to(REAL)
        grad = grad_out * weights
        if ADD:
            grad += tl.load(grad_x_ptr + offset, real, 0.0)
        tl.store(grad_x_ptr + offset, grad, real)

        shares = tl.where(real, grad_out * drop_ignored(ranked, weights), 0.0)
        if len(thresholds) == 0:
            _add_to(partial_ptr, shares, wanted, TILE)
        else:
            current = tl.min(row)
            while current < rows:
                own = tl.where(row == current, shares, 0.0)
                _add_to(partial_ptr + current * cells, own, wanted, TILE)
                current = tl.min(tl.where(row > current, row, rows))


@triton.jit
def _add_to(partial_ptr, shares, wanted, TILE: tl.constexpr):
    """Add a tile's shares to sums that no other program touches."""
    total = tl.load(partial_ptr, wanted, 0.0) + sum_positions(shares, TILE)[None, :, :]
    tl.store(partial_ptr, total, wanted)
    tl.debug_barrier()  # another thread may be the one to read them next


@triton.jit
def _row_and_weights(
    weights_ptr, point, size, kernel, cells, thresholds, TILE: tl.constexpr, BITS: tl.constexpr
):
    """Each window's row of the table, and the weight of each sorted slot."""
    row = 0
    if len(thresholds) > 0:
        count = count_real(point, size, kernel, TILE)
        for i in tl.static_range(len(thresholds)):
            row += (2 * count + 3 > thresholds[i]).to(tl.int32)
    rank = _ranks(BITS)
    return row, tl.load(weights_ptr + (row * cells + rank), rank < cells, 0.0)


@triton.jit
def _ranked_window(
    x_ptr, order_ptr, live, image, channel, point, size, kernel, channels,
    TILE: tl.constexpr, BITS: tl.constexpr, REAL: tl.constexpr, TRACK: tl.constexpr,
):  # fmt: skip
    """Sort the slots: their values (0 for padding), offsets (if TRACK), and which are real."""
    slot = tl.arange(0, 1 << BITS)[None, None, :]
    surplus, tap = unravel(slot.to(image.dtype), kernel)
    real, cell = live & (surplus == 0), ()
    for axis in tl.static_range(len(size)):
        start = point[axis] * TILE.stride[axis] - TILE.padding[axis]
        cell += (start + tap[axis] * TILE.dilation[axis],)
        real &= (cell[axis] >= 0) & (cell[axis] < size[axis])
    offset = address(image, channel, cell, size, channels, TILE)
    values = tl.load((x_ptr if order_ptr is None else order_ptr) + offset, real, 0.0).to(REAL)

    # Integer keys have room below -inf for padding, and above +inf for NaN. Both zeros get 0.
    KEY: tl.constexpr = tl.int64 if REAL.is_fp64() else tl.int32
    TOP: tl.constexpr = (1 << (KEY.primitive_bitwidth - 1)) - 1
    magnitude = tl.abs(values).to(KEY, bitcast=True)
    keys = tl.where(values != values, TOP, tl.where(values < 0, -magnitude, magnitude))
    keys = tl.where(real, keys, -TOP)
    if not TRACK:
        keys, _ = _sort(keys, 0, BITS, False)
    elif REAL.is_fp32() and not TILE.wide:
        # One 64-bit comparison is cheaper than two of 32 bits.
        packed = keys.to(tl.int64) << 32 | (~offset).to(tl.uint32).to(tl.int64)
        packed, _ = _sort(packed, 0, BITS, False)
        keys, offset = (packed >> 32).to(tl.int32), ~packed.to(tl.int32)
    else:
        keys, ties = _sort(keys, ~offset, BITS, True)
        offset = ~ties
    real = keys != -TOP
    if order_ptr is None:
        magnitude = tl.abs(keys).to(REAL, bitcast=True)
        values = tl.where(real, tl.where(keys < 0, -magnitude, magnitude), 0.0)
    else:
        values = tl.load(x_ptr + offset, real, 0.0).to(REAL)
    return values, offset, real


@triton.jit
def _ranks(BITS: tl.constexpr):
    """The rank that each slot holds after sorting: its index, with the bits reversed.

    The network pairs close ranks most often. Distant slots lie in the same thread, so with this
    order those exchanges need no shuffle between threads.
    """
    slot = tl.arange(0, 1 << BITS)[None, None, :]
    rank = tl.zeros_like(slot)
    for bit in tl.static_range(BITS):
        rank |= (slot >> (BITS - 1 - bit) & 1) << bit
    return rank


@triton.jit
def _sort(keys, ties, BITS: tl.constexpr, WITH_TIES: tl.constexpr):
    """A bitonic sort of integers, largest first, into the order of `_ranks`.

    If WITH_TIES, `ties` is sorted along with the keys and decides between equal ones.
    """
    rank = _ranks(BITS)
    for stage in tl.static_range(1, BITS + 1):
        # Every other run has to ascend. With its bits inverted meanwhile, it can descend too.
        invert = -(rank >> stage & 1)
        keys ^= invert
        if WITH_TIES:
            ties ^= invert
        for bit in tl.static_range(stage - 1, -1, -1):
            wants_larger = rank >> bit & 1 == 0
            rival = _partner(keys, 1 << (BITS - 1 - bit))
            larger = keys > rival
            if WITH_TIES:
                rival_ties = _partner(ties, 1 << (BITS - 1 - bit))
                larger |= (keys == rival) & (ties > rival_ties)
                ties = tl.where(larger == wants_larger, ties, rival_ties)
            keys = tl.where(larger == wants_larger, keys, rival)
        keys ^= invert
        if WITH_TIES:
            ties ^= invert
    return keys, ties


@triton.jit
def _partner(x, DISTANCE: tl.constexpr):
    """The integer in slot `i ^ DISTANCE`, for each slot i. It compiles to a shuffle at most."""
    pairs = tl.reshape(x, (x.numel // (2 * DISTANCE), 2, DISTANCE))
    return tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, x.shape)
