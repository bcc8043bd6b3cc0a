"""The routine that pools a region: a box of windows whose real cells lie alike.

Memory is channels-last here, and a vector's lanes are channels. Padding does not exist: a short
window is just a window of fewer cells, with its own row of the weight table.
"""

import functools
from typing import Any, NamedTuple

from numba.core import types

from rankpool.ops.numba import any_window, small_window
from rankpool.ops.numba.encoding import STORAGE, sum_type
from rankpool.ops.numba.routines import block_type, compile_routine, read_block
from rankpool.ops.numba.simd import traced
from rankpool.ops.numba.variant import Variant


class Loop(NamedTuple):
    """One axis of a region. Steps are in elements."""

    windows: int
    step: int
    out_step: int


class Region(NamedTuple):
    x: int  # at the first window's first real cell, as are the next three
    order: int
    grad_x: int
    coming_grad_x: int  # what to prefetch for it
    out: int  # its gradient, in the backward pass
    lanes: int
    maps: Loop
    depth: Loop
    height: Loop
    width: Loop
    ahead: int  # offsets of cells that will be wanted soon
    cells: int
    offsets: int  # of the real cells from the first, in row-major order
    weights: int  # (ranks,), or (ranks, channels)
    channels: int
    sums: int  # the weights' gradient, (ranks, sums_pitch)
    sums_pitch: int
    ranked: int  # room for `any_window` to sort in
    passes: int
    pass_count: int
    not_finite: int


_REGION: Any = None
_POOL: Any = None


def _sweep(block: Any) -> None:
    _POOL(read_block(block, _REGION))


@functools.cache
def routine(variant: Variant) -> Any:
    stored, wide = STORAGE[variant.dtype], STORAGE[sum_type(variant.dtype)]
    region = block_type(
        Region,
        x=stored,
        order=stored,
        grad_x=wide if variant.overlapping else stored,
        coming_grad_x=stored,
        out=stored,
        ahead=types.int64,
        offsets=types.int64,
        weights=wide,
        sums=wide,
        ranked=wide,
        passes=types.int64,
        not_finite=types.int64,
    )
    module = small_window if variant.cells else any_window
    pool = traced(
        functools.partial(module.backward if variant.backward else module.forward, variant)
    )
    return compile_routine(_sweep, variant, _REGION=region, _POOL=pool)
