# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"
# ruff: noqa: RUF005 (Triton has no starred expressions)
"""Kernels for small windows: a thread holds a window in registers, as a tuple of tiles.

Forward, a thread sorts its window with a network and sums it. Backward, it owns a patch of the
input, one stride long on each axis, and the window of the same index (for 3x3, two of each). It
loads every window that touches the patch and counts the ranks of its cells in each. So each input
gradient has one writer, with no atomics and no saved ranks.

Tiles are flat here. With two axes, Triton 3.6 gives the weights that ranks look up another layout
than the cells, and converts between them through shared memory, with barriers.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankpool.ops.problem import Problem
from rankpool.ops.triton.stencil import make_stencil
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

WARPS = 4
ENOUGH_PROGRAMS = 2048  # a few waves on an H100
MAX_TILES_PER_PROGRAM = 8


def suits_forward(problem: Problem) -> bool:
    """Whether a window fits into registers. Global windows would compile for each map size."""
    return problem.window.cells <= (4 if is_global(problem) else 32)


def suits_backward(problem: Problem) -> bool:
    """Whether the stencil and the running sums of the table's gradient fit into registers."""
    window = problem.window
    if not suits_forward(problem) or max(window.cells, math.prod(window.stride)) > 16:
        return False
    return len(make_stencil(window, True).cells) <= 64 and len(problem.counts) * window.cells <= 64


def plan_forward(problem: Problem) -> Callable[..., None]:
    stencil = make_stencil(problem.window, False)
    tiling = _tiling(problem, len(stencil.cells))
    batch, channels = batch_and_channels(problem)
    positions = batch * math.prod(map(ceil_div, problem.output_size, stencil.repeat))
    programs = ceil_div(positions, tiling.positions) * ceil_div(channels, tiling.channels)
    sizes = (channels, positions, *three_axes(problem.size), *three_axes(problem.output_size))
    launch = Launch(_forward, programs, WARPS, *sizes, tiling, stencil, problem.counts)
    return lambda x, order, table, out: launch(x, table, out)


def plan_backward(problem: Problem) -> Callable[..., None]:
    stencil = make_stencil(problem.window, True)
    tiling = _tiling(problem, len(stencil.cells) + len(stencil.patch) + sum(problem.counts))
    batch, channels = batch_and_channels(problem)
    grid = map(max, map(ceil_div, problem.size, tiling.stride), problem.output_size)
    positions = batch * math.prod(map(ceil_div, grid, stencil.repeat))
    tiles, blocks = ceil_div(positions, tiling.positions), ceil_div(channels, tiling.channels)
    # Summing across threads is dear, so a program takes several tiles if enough programs remain.
    share = min(MAX_TILES_PER_PROGRAM, ceil_div(tiles * blocks, ENOUGH_PROGRAMS))
    groups = ceil_div(tiles, share)
    parts = groups if tiling.per_channel else groups * blocks
    paired = not problem.channels_last and tiling.stride[-1] == 2 and problem.size[-1] % 2 == 0
    sizes = (channels, positions, *three_axes(problem.size), *three_axes(problem.output_size))
    constants = (tiling, stencil, problem.counts, paired)
    launch = Launch(_backward, groups * blocks, WARPS, *sizes, share, *constants)

    def run(
        x: Tensor, order: None, table: Tensor, grad_out: Tensor, grad_x: Tensor, grad_table: Tensor
    ) -> None:
        partial_sums = table.new_empty(parts, *grad_table.shape)
        launch(x, table, grad_out, grad_x, partial_sums)
        torch.sum(partial_sums, 0, out=grad_table)

    return run


def _tiling(problem: Problem, live_values: int) -> Tiling:
    """Give a thread as many positions as its registers hold, to keep many loads in flight."""
    registers = live_values * (2 if problem.dtype == torch.float64 else 1)
    per_thread = 4 if registers <= 16 else 2 if registers <= 32 else 1
    return make_tiling(problem, 32 * WARPS * per_thread)


@triton.jit(do_not_specialize=SIZES)
def _forward(
    x_ptr, table_ptr, out_ptr,
    channels, positions, depth, height, width, out_depth, out_height, out_width,
    TILE: tl.constexpr, STENCIL: tl.constexpr, COUNTS: tl.constexpr,
):  # fmt: skip
    N: tl.constexpr = len(STENCIL.members[0])
    size = spatial_axes(depth, height, width, TILE)
    out_size = spatial_axes(out_depth, out_height, out_width, TILE)
    tile, block, _ = program_share(channels, TILE)
    channel = _channel_lanes(block, TILE)
    live, image, point = _locate(tile, positions, out_size, TILE, STENCIL)
    live &= channel < channels
    weights_ptr = weight_set(table_ptr, channel, channels, TILE, len(COUNTS) * N)

    origin, steps = _patch_origin(image, channel, point, size, channels, TILE)
    real = _real_cells(live, point, size, TILE, STENCIL, COUNTS[0] == N and len(STENCIL.owned) == 1)
    values = _load_cells(x_ptr + origin, steps, real, STENCIL, table_ptr.dtype.element_ty)
    for w in tl.static_range(len(STENCIL.owned)):
        exists, offset, row_start = _window(
            live, image, channel, point, size, out_size, channels, w, TILE, STENCIL, COUNTS
        )
        ranked = _sort(values, w, STENCIL)
        total = tl.where(ranked[0] != ranked[0], ranked[0], 0.0)  # a NaN counts under any weight
        for rank in tl.static_range(N):
            weight = tl.load(weights_ptr + row_start.to(tl.int32) + rank)
            total = tl.where(weight != 0, total + weight * ranked[rank], total)
        tl.store(out_ptr + offset, total, exists)


@triton.jit(do_not_specialize=(*SIZES, "tiles"))
def _backward(
    x_ptr, table_ptr, grad_out_ptr, grad_x_ptr, partial_ptr,
    channels, positions, depth, height, width, out_depth, out_height, out_width, tiles,
    TILE: tl.constexpr, STENCIL: tl.constexpr, COUNTS: tl.constexpr, PAIRED: tl.constexpr,
):  # fmt: skip
    pointers = x_ptr, table_ptr, grad_out_ptr, grad_x_ptr, partial_ptr
    sizes = channels, positions, depth, height, width, out_depth, out_height, out_width, tiles
    # The rules for NaN and infinities are dear, so only a program that meets one repeats with them.
    if _backward_pass(pointers, sizes, TILE, STENCIL, COUNTS, PAIRED, False):
        _careful_pass(pointers, sizes, TILE, STENCIL, COUNTS, PAIRED)


@triton.jit(noinline=True)  # or Triton would take twice as long to compile
def _careful_pass(
    pointers, sizes,
    TILE: tl.constexpr, STENCIL: tl.constexpr, COUNTS: tl.constexpr, PAIRED: tl.constexpr,
):  # fmt: skip
    _backward_pass(pointers, sizes, TILE, STENCIL, COUNTS, PAIRED, True)


@triton.jit
def _backward_pass(
    pointers, sizes,
    TILE: tl.constexpr, STENCIL: tl.constexpr, COUNTS: tl.constexpr, PAIRED: tl.constexpr,
    CAREFUL: tl.constexpr,
):  # fmt: skip
    """Write a program's share of both gradients, and return whether it met NaN or an infinity."""
    x_ptr, table_ptr, grad_out_ptr, grad_x_ptr, partial_ptr = pointers
    channels, positions, depth, height, width, out_depth, out_height, out_width, tiles = sizes
    N: tl.constexpr = len(STENCIL.members[0])
    ENTRIES: tl.constexpr = len(COUNTS) * N
    ENTRY_SLOTS: tl.constexpr = triton.next_power_of_2(ENTRIES)
    size = spatial_axes(depth, height, width, TILE)
    out_size = spatial_axes(out_depth, out_height, out_width, TILE)
    group, block, blocks = program_share(channels, TILE)
    lanes = _channel_lanes(block, TILE)
    sums, probe = _sweep(
        x_ptr, weight_set(table_ptr, lanes, channels, TILE, ENTRIES), grad_out_ptr, grad_x_ptr,
        lanes, channels, group * tiles, tiles, positions, size, out_size,
        TILE, STENCIL, COUNTS, PAIRED, CAREFUL,
    )  # fmt: skip

    entry = tl.arange(0, ENTRY_SLOTS)[None, :]
    totals = tl.full((TILE.channels if TILE.per_channel else 1, ENTRY_SLOTS), 0, probe.dtype)
    for i in tl.static_range(ENTRIES):
        if i % N < COUNTS[i // N]:
            total = sum_positions(sums[i].reshape(TILE.positions, TILE.channels), TILE)
            totals = tl.where(entry == i, total[:, None], totals)
            probe += sums[i]
    if TILE.per_channel:
        channel = block * TILE.channels + tl.arange(0, TILE.channels)[:, None]
        part, wanted = group * channels + channel, (entry < ENTRIES) & (channel < channels)
    else:
        part, wanted = group * blocks + block, entry < ENTRIES
    tl.store(partial_ptr + part.to(tl.int64) * ENTRIES + entry, totals, wanted)
    return tl.sum(probe) * 0 != 0


@triton.jit
def _sweep(
    x_ptr, weights_ptr, grad_out_ptr, grad_x_ptr,
    channel, channels, first_tile, tiles, positions, size, out_size,
    TILE: tl.constexpr, STENCIL: tl.constexpr, COUNTS: tl.constexpr, PAIRED: tl.constexpr,
    CAREFUL: tl.constexpr,
):  # fmt: skip
    """Write the input gradient of some tiles.

    Returns their share of the table's gradient, entry by entry, and a sum of the patches' values
    and gradients. Unless CAREFUL, the results hold only if all of that is finite.
    """
    N: tl.constexpr = len(STENCIL.members[0])
    REAL: tl.constexpr = weights_ptr.dtype.element_ty
    grid = ()
    for axis in tl.static_range(len(TILE.stride)):
        patches = (size[axis] + TILE.stride[axis] - 1) // TILE.stride[axis]
        grid += (tl.maximum(patches, out_size[axis]),)
    probe, sums = tl.full(channel.shape, 0, REAL), ()
    for _ in tl.static_range(len(COUNTS) * N):
        sums += (probe,)

    tile = first_tile
    while tile < first_tile + tiles:
        live, image, point = _locate(tile, positions, grid, TILE, STENCIL)
        tile += 1
        live &= channel < channels
        origin, steps = _patch_origin(image, channel, point, size, channels, TILE)
        real = _real_cells(live, point, size, TILE, STENCIL, False)
        values = _load_cells(x_ptr + origin, steps, real, STENCIL, REAL)

        exists, grad_out, row_start = (), (), ()
        for w in tl.static_range(len(STENCIL.shifts)):
            inside, offset, start = _window(
                live, image, channel, point, size, out_size, channels, w, TILE, STENCIL, COUNTS
            )
            exists, row_start = exists + (inside,), row_start + (start,)
            grad_out += (tl.load(grad_out_ptr + offset, inside, 0.0).to(REAL),)

        grads = ()
        for i in tl.static_range(len(STENCIL.patch)):
            grad = _cell_gradient(
                values, real, weights_ptr, exists, grad_out, row_start, i, STENCIL, CAREFUL
            )
            probe += grad + tl.where(real[STENCIL.patch[i]], values[STENCIL.patch[i]], 0.0)
            grads += (grad,)
        _store_patch(grad_x_ptr, origin, steps, grads, real, STENCIL, PAIRED)

        for w in tl.static_range(len(STENCIL.owned)):
            ranked = _sort(values, w, STENCIL)
            sums = _accumulate(
                sums, ranked, weights_ptr, exists[w], grad_out[w], row_start[w], COUNTS, CAREFUL
            )
    return sums, probe


@triton.jit
def _accumulate(
    sums, ranked, weights_ptr, exists, grad_out, row_start,
    COUNTS: tl.constexpr, CAREFUL: tl.constexpr,
):  # fmt: skip
    """Add a window's share of the table's gradient to the sums of its row."""
    updated = ()
    for row in tl.static_range(len(COUNTS)):
        here = exists & (row_start == row * len(ranked))
        for rank in tl.static_range(len(ranked)):
            total, value = sums[len(updated)], ranked[rank]
            if rank < COUNTS[row]:
                if CAREFUL:
                    value = drop_ignored(value, tl.load(weights_ptr + len(updated)))
                total = tl.where(here, total + grad_out * value, total)
            updated += (total,)
    return updated


@triton.jit
def _cell_gradient(
    values, real, weights_ptr, exists, grad_out, row_start,
    INDEX: tl.constexpr, STENCIL: tl.constexpr, CAREFUL: tl.constexpr,
):  # fmt: skip
    """The gradient of a cell of the patch, summed over the windows that hold it."""
    CELL: tl.constexpr = STENCIL.patch[INDEX]
    WIDTH: tl.constexpr = STENCIL.kernel[-1]
    value = values[CELL]
    # Counting in floats moves the additions to the GPU's wider floating-point pipeline.
    beaten_by = ()
    for i in tl.static_range(len(values)):
        score = 0.0
        if STENCIL.rivals[INDEX][i]:
            rival = values[i]
            if CAREFUL and i < CELL:
                beats = real[i] & ((rival >= value) | (rival != rival))
            elif CAREFUL:
                beats = ~(rival <= value) & (value == value)
            elif i < CELL:
                beats = ~(rival < value)  # negated, so that a NaN rival wins
            else:
                beats = ~(rival <= value)
            score = tl.where(beats, 1.0, 0.0)
        beaten_by += (score,)

    grad = tl.zeros_like(value)
    for w in tl.static_range(len(STENCIL.shifts)):
        if STENCIL.covers[INDEX][w]:
            entry = row_start[w]
            # Line by line, so that overlapping windows share their sums.
            for first in tl.static_range(0, len(STENCIL.members[w]), WIDTH):
                line = beaten_by[STENCIL.members[w][first]]
                for i in tl.static_range(first + 1, first + WIDTH):
                    line += beaten_by[STENCIL.members[w][i]]
                entry += line
            term = grad_out[w] * tl.load(weights_ptr + entry.to(tl.int32))
            grad += tl.where(exists[w], term, 0.0) if CAREFUL else term
    return grad


@triton.jit
def _store_patch(
    grad_x_ptr, origin, steps, grads, real, STENCIL: tl.constexpr, PAIRED: tl.constexpr
):
    """Write the patch. Neighbours in a row go out together if PAIRED, which fills whole sectors."""
    for i in tl.static_range(0, len(STENCIL.patch), 2 if PAIRED else 1):
        offset, inside = origin, real[STENCIL.patch[i]]
        for axis in tl.static_range(len(steps)):
            offset += STENCIL.cells[STENCIL.patch[i]][axis] * steps[axis]
        if PAIRED:
            pair = (offset >> 1 << 1)[:, None] + tl.arange(0, 2)  # shows Triton that it is even
            tl.store(grad_x_ptr + pair, tl.join(grads[i], grads[i + 1]), inside[:, None])
        else:
            tl.store(grad_x_ptr + offset, grads[i], inside)


@triton.jit
def _patch_origin(image, channel, point, size, channels, TILE: tl.constexpr):
    """The offset of the patch's first cell, and the input's stride on each axis."""
    corner, steps = (), (tl.cast(channels, image.dtype) if TILE.channels_last else 1,)
    for axis in tl.static_range(len(TILE.stride)):
        corner += (point[axis] * TILE.stride[axis],)
    for axis in tl.static_range(len(size) - 1, 0, -1):
        steps = (steps[0] * size[axis],) + steps
    return address(image, channel, corner, size, channels, TILE), steps


@triton.jit
def _real_cells(live, point, size, TILE: tl.constexpr, STENCIL: tl.constexpr, ALL: tl.constexpr):
    """For each cell, whether it lies inside the map."""
    UNSIGNED: tl.constexpr = tl.uint64 if TILE.wide else tl.uint32  # one test for both ends
    real = ()
    for i in tl.static_range(len(STENCIL.cells)):
        inside = live
        for axis in tl.static_range(0 if ALL else len(size)):
            coordinate = point[axis] * TILE.stride[axis] + STENCIL.cells[i][axis]
            inside &= coordinate.to(UNSIGNED) < size[axis].to(UNSIGNED)
        real += (inside,)
    return real


@triton.jit
def _load_cells(origin_ptr, steps, real, STENCIL: tl.constexpr, REAL: tl.constexpr):
    """The cells' values, with -inf for padding."""
    values = ()
    for i in tl.static_range(len(STENCIL.cells)):
        pointer = origin_ptr
        for axis in tl.static_range(len(steps)):
            pointer += STENCIL.cells[i][axis] * steps[axis]
        value = tl.load(pointer, real[i], float("-inf"))
        if value.dtype == tl.bfloat16:  # after a cast, each comparison would take two instructions
            bits = value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
            values += (bits.to(tl.float32, bitcast=True),)
        else:
            values += (value.to(REAL),)
    return values


@triton.jit
def _channel_lanes(block, TILE: tl.constexpr):
    return block * TILE.channels + tl.arange(0, TILE.positions * TILE.channels) % TILE.channels


@triton.jit
def _locate(tile, positions, grid, TILE: tl.constexpr, STENCIL: tl.constexpr):
    """For each position of a tile: whether it is in use, its image, and its first window."""
    position = tile * TILE.positions + tl.arange(0, TILE.positions * TILE.channels) // TILE.channels
    threads, point = (), ()
    for axis in tl.static_range(len(TILE.stride)):
        threads += ((grid[axis] + STENCIL.repeat[axis] - 1) // STENCIL.repeat[axis],)
    image, thread = unravel(position, threads)
    for axis in tl.static_range(len(TILE.stride)):
        point += (thread[axis] * STENCIL.repeat[axis],)
    return position < positions, image, point


@triton.jit
def _window(
    live, image, channel, point, size, out_size, channels,
    INDEX: tl.constexpr, TILE: tl.constexpr, STENCIL: tl.constexpr, COUNTS: tl.constexpr,
):  # fmt: skip
    """Whether a window exists, its offset in the output, and where its row of the table starts."""
    UNSIGNED: tl.constexpr = tl.uint64 if TILE.wide else tl.uint32  # one test for both ends
    exists, shifted = live, ()
    for axis in tl.static_range(len(TILE.stride)):
        shifted += (point[axis] + STENCIL.shifts[INDEX][axis],)
        exists &= shifted[axis].to(UNSIGNED) < out_size[axis].to(UNSIGNED)
    row_start = tl.zeros((1,), tl.float32)
    if len(COUNTS) > 1:
        KERNEL: tl.constexpr = STENCIL.kernel
        count = count_real(shifted, size, KERNEL, TILE)
        for row in tl.static_range(1, len(COUNTS)):
            row_start = tl.where(count >= COUNTS[row], row * len(STENCIL.members[0]), row_start)
    return exists, address(image, channel, shifted, out_size, channels, TILE), row_start


@triton.jit
def _sort(cells, INDEX: tl.constexpr, STENCIL: tl.constexpr):
    """A window's values, largest first. Only the maximum passes a NaN on, so NaN sorts first."""
    MEMBERS: tl.constexpr = STENCIL.members[INDEX]
    NETWORK: tl.constexpr = STENCIL.network
    values = ()
    for i in tl.static_range(len(MEMBERS)):
        values += (cells[MEMBERS[i]],)
    for i in tl.static_range(len(NETWORK)):
        a, b = values[NETWORK[i][0]], values[NETWORK[i][1]]
        high, low = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL), tl.minimum(a, b)
        before, between = values[: NETWORK[i][0]], values[NETWORK[i][0] + 1 : NETWORK[i][1]]
        values = before + (high,) + between + (low,) + values[NETWORK[i][1] + 1 :]
    return values
