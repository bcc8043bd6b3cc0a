"""Routines that copy between a tensor and a channels-last buffer in the type of the sums."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rankpool.ops.numba.encoding import STORAGE, read, sum_type, write
from rankpool.ops.numba.routines import block_type, compile_routine, read_block
from rankpool.ops.numba.simd import (
    LANES,
    Pointer,
    Value,
    first_lanes,
    loop,
    minimum,
    traced,
    transpose,
    where,
)


class Copy(NamedTuple):
    """The same run of cells in some channels of some maps."""

    tensor: int
    buffer: int
    maps: int
    lanes: int  # channels to copy
    cells: int
    area: int  # cells of a whole map
    channels: int  # of the tensor
    pitch: int  # elements per cell of the buffer


def _transposing(into_buffer: bool, copy: Any) -> None:
    """For a tensor whose channels come first. The buffer needs room for LANES more cells."""
    ahead = where(copy.area < 8 * LANES, copy.area * LANES, copy.area.like(4 * LANES))
    with loop(copy.maps) as m, loop(copy.lanes, LANES) as lane, loop(copy.cells, LANES) as cell:
        lanes, cells = copy.lanes - lane, copy.cells - cell
        first = copy.tensor + (m * copy.channels + lane) * copy.area + cell
        # Lanes past the last channel repeat it.
        runs = [first + minimum(lanes - 1, index) * copy.area for index in range(LANES)]
        for run in runs:
            (run + ahead).prefetch()
        corner = copy.buffer + (m * copy.area + cell) * copy.pitch + lane
        vectors = [corner + copy.pitch * index for index in range(LANES)]
        if into_buffer:
            _fill(runs, cells, vectors, lanes)
        else:
            _drain(runs, cells, vectors)


def _fill(runs: list[Pointer], cells: Value, vectors: list[Pointer], lanes: Value) -> None:
    # A narrow buffer's cell is overrun, but then rewritten by the next.
    for vector, value in zip(vectors, transpose([read(run, cells) for run in runs]), strict=True):
        vector[0] = where(first_lanes(lanes), value, value.like(0))


def _drain(runs: list[Pointer], cells: Value, vectors: list[Pointer]) -> None:
    values = transpose([vector[0] for vector in vectors])
    for index in reversed(range(LANES)):  # so that the last channel overwrites its repeats
        write(runs[index], values[index], cells)


def _straight(copy: Any) -> None:
    """Into a channels-last tensor."""
    elements = ((copy.maps - 1) * copy.area + copy.cells) * copy.pitch
    with loop(elements, LANES) as at:
        write(copy.tensor + at, (copy.buffer + at)[0], elements - at)


_WAYS: dict[str, Callable[[Any], None]] = {
    "transpose in": functools.partial(_transposing, True),
    "transpose out": functools.partial(_transposing, False),
    "straight out": _straight,
}
_COPY: Any = None
_MOVE: Any = None


def _copy(block: Any) -> None:
    _MOVE(read_block(block, _COPY))


@functools.cache
def routine(way: str, dtype: torch.dtype) -> Any:
    copy = block_type(Copy, tensor=STORAGE[dtype], buffer=STORAGE[sum_type(dtype)])
    return compile_routine(_copy, (way, dtype), _COPY=copy, _MOVE=traced(_WAYS[way]))
