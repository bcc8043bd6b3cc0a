"""Copies between a tensor and a tile's buffer, which holds one vector per cell.

The lanes are channels of one image in channels-last memory. Otherwise they are consecutive maps,
and rows are transposed on the way. Either way the pooling sees the same buffer.
"""

from typing import Any, NamedTuple

from rankpool.ops.numba.encoding import padding_key, read, to_key, write
from rankpool.ops.numba.simd import LANES, Pointer, Value, advance, jit, minimum, traced, transpose


class Extent(NamedTuple):
    """The cells [start, stop) of one axis. They may reach past the tensor's `size`."""

    start: int
    stop: int
    size: int
    origin: int  # the buffer's first cell
    staged: int  # the buffer's length


class Group(NamedTuple):
    """The lanes of a task."""

    map: int  # the first one
    channel: int  # the first one within a cell
    cell: int
    lanes: int


@jit
def stage(tensor: Any, group: Group, box: Any, buffer: Any) -> None:
    """Copy a box of three `Extent`s into the buffer as keys, with padding outside the tensor."""
    depth, height, width = box
    area = depth.size * height.size * width.size
    tensor = advance(tensor, group.map * area * group.cell + group.channel)
    for d in range(depth.start, depth.stop):
        for h in range(height.start, height.stop):
            row = advance(buffer, _row_start(box, d, h))
            source = advance(tensor, (d * height.size + h) * width.size * group.cell)
            start = stop = width.stop
            if 0 <= d < depth.size and 0 <= h < height.size:
                start, stop = max(width.start, 0), min(width.stop, width.size)
            if group.cell == 1:
                for w in range(start, stop, LANES):
                    _stage_across_maps(source, w, stop - w, area, group.lanes, row)
            else:
                for w in range(start, stop):
                    _stage_cell(source, w, group.cell, group.lanes, row)
            for w in range(width.start, start):
                _stage_padding(w, row)
            for w in range(stop, width.stop):
                _stage_padding(w, row)


@jit
def unstage(buffer: Any, box: Any, group: Group, tensor: Any) -> None:
    """Copy a box of floats, which must lie inside the tensor, out of the buffer."""
    depth, height, width = box
    area = depth.size * height.size * width.size
    tensor = advance(tensor, group.map * area * group.cell + group.channel)
    for d in range(depth.start, depth.stop):
        for h in range(height.start, height.stop):
            row = advance(buffer, _row_start(box, d, h))
            target = advance(tensor, (d * height.size + h) * width.size * group.cell)
            if group.cell == 1:
                for w in range(width.start, width.stop, LANES):
                    _unstage_across_maps(row, w, width.stop - w, area, group.lanes, target)
            else:
                for w in range(width.start, width.stop):
                    _unstage_cell(row, w, group.cell, group.lanes, target)


@jit
def _row_start(box: Any, d: int, h: int) -> int:
    """Where cell (d, h, 0) of the tensor would be in the buffer."""
    depth, height, width = box
    row = (d - depth.origin) * height.staged + h - height.origin
    return (row * width.staged - width.origin) * LANES


@traced
def _stage_cell(source: Pointer, w: Value, cell: Value, lanes: Value, row: Pointer) -> None:
    row[w] = to_key(read(source + w * cell, lanes)).as_float()


@traced
def _unstage_cell(row: Pointer, w: Value, cell: Value, lanes: Value, target: Pointer) -> None:
    write(target + w * cell, row[w], lanes)


@traced
def _stage_padding(w: Value, row: Pointer) -> None:
    row[w] = padding_key(row[w]).as_float()


def _map_of_each_lane(first: Pointer, area: Value, lanes: Value) -> list[Pointer]:
    """Lanes past the last map repeat it."""
    return [first + minimum(lanes - 1, lane) * area for lane in range(LANES)]


@traced
def _stage_across_maps(
    source: Pointer, w: Value, count: Value, area: Value, lanes: Value, row: Pointer
) -> None:
    runs = [read(run, count) for run in _map_of_each_lane(source + w, area, lanes)]
    for step, column in enumerate(transpose(runs)):
        row[w + step] = to_key(column).as_float()


@traced
def _unstage_across_maps(
    row: Pointer, w: Value, count: Value, area: Value, lanes: Value, target: Pointer
) -> None:
    runs = transpose([row[w + step] for step in range(LANES)])
    targets = _map_of_each_lane(target + w, area, lanes)
    for lane in reversed(range(LANES)):  # so that the last map's own lane overwrites its repeats
        write(targets[lane], runs[lane], count)
