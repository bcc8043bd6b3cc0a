"""Routines that gather the weights' gradient: from vectors to float64 totals to the result."""

import functools
import math
from typing import Any, NamedTuple

import torch
from numba.core import types

from rankpool.ops.numba.encoding import STORAGE
from rankpool.ops.numba.routines import block_type, compile_routine, read_block
from rankpool.ops.numba.simd import FLOAT64, LANES, loop, sum_lanes, traced


class Flush(NamedTuple):
    sums: int  # (entries, pitch)
    totals: int  # (entries, sets), from the first lane's channel
    entries: int
    pitch: int
    sets: int
    lanes: int


class Finish(NamedTuple):
    totals: int  # (chunks, entries, sets)
    grad_table: int  # (sets, entries)
    not_finite: int
    chunks: int
    entries: int
    sets: int


_BLOCK: Any = None


@traced
def _add_across_lanes(flush: Any) -> None:
    with loop(flush.entries) as entry:
        total = flush.totals + entry
        total.set_scalar(total.scalar() + sum_lanes(flush.sums[entry].convert("fpext", FLOAT64)))


@traced
def _add_by_lane(flush: Any) -> None:
    with loop(flush.entries) as entry, loop(flush.lanes, LANES) as lane:
        totals, count = flush.totals + entry * flush.sets + lane, flush.lanes - lane
        sums = (flush.sums + entry * flush.pitch + lane)[0].convert("fpext", FLOAT64)
        totals.store(totals.load(count) + sums, count)


def _flush(block: Any) -> None:
    flush = read_block(block, _BLOCK)
    if flush.sets == 1:
        _add_across_lanes(flush)
    else:
        _add_by_lane(flush)


def _finish(block: Any) -> None:
    finish = read_block(block, _BLOCK)
    for entry in range(finish.entries):
        for channel in range(finish.sets):
            total = 0.0
            for chunk in range(finish.chunks):
                total += finish.totals[(chunk * finish.entries + entry) * finish.sets + channel]
            finish.grad_table[channel * finish.entries + entry] = total
            if not math.isfinite(total):
                finish.not_finite[0] = 1


@functools.cache
def flush_routine(dtype: torch.dtype) -> Any:
    flush = block_type(Flush, sums=STORAGE[dtype], totals=types.float64)
    return compile_routine(_flush, dtype, _BLOCK=flush)


@functools.cache
def finish_routine(dtype: torch.dtype) -> Any:
    pointees: dict[str, types.Type] = {
        "totals": types.float64,
        "grad_table": STORAGE[dtype],
        "not_finite": types.int64,
    }
    return compile_routine(_finish, dtype, _BLOCK=block_type(Finish, **pointees))
