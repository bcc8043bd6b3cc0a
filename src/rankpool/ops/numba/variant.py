"""What a region's routine is compiled for, and the accesses that differ between variants."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from rankpool.ops.numba.simd import LANES, Operand, Value, Variable, loop, multiply_add, where


class Variant(NamedTuple):
    dtype: torch.dtype
    backward: bool
    shared: bool  # one set of weights for all channels
    overlapping: bool  # the input's gradient is added to, in the type of the sums
    cells: int = 0  # unrolled for this many finite values; 0 serves any number of any values
    whole: bool = False  # the lanes always fill their vectors
    flat: bool = False  # the lanes run on through a row's windows
    spacing: int = 1  # elements from one lane's cell to the next lane's
    bundle: int = 1  # adjacent cells that are read and written together
    prefetches: int = 0
    has_order: bool = False

    def lanes_left(self, region: Any, lane: Value) -> Value:
        """How many lanes are left from this one on."""
        return lane.like(LANES) if self.whole else region.lanes - lane

    def weight(self, region: Any, rank: Operand, lane: Value) -> Value:
        if self.shared:
            return (region.weights + rank).scalar().broadcast()
        return (region.weights + region.channels * rank + lane).load(self.lanes_left(region, lane))

    def add_to_sums(self, region: Any, rank: Operand, lane: Value, a: Value, b: Value) -> None:
        sums = region.sums + region.sums_pitch * rank + (0 if self.shared else lane)
        sums[0] = multiply_add(a, b, sums[0])


@contextlib.contextmanager
def each_vector(region: Any) -> Iterator[tuple[Value, Value, Value]]:
    """Loops over a region. Gives a window's offsets in the input and output, and a lane."""
    maps, depth, height, width = region.maps, region.depth, region.height, region.width
    with loop(maps.windows) as m, loop(depth.windows) as d, loop(height.windows) as h:
        at = Variable(m * maps.step + d * depth.step + h * height.step)
        out_at = Variable(m * maps.out_step + d * depth.out_step + h * height.out_step)
        lane = Variable(h.like(0))
        # One loop over windows and their vectors, since either may be very short.
        with loop(width.windows * ((region.lanes + LANES - 1) // LANES)):
            yield at.get(), out_at.get(), lane.get()
            stays = lane.get() + LANES < region.lanes
            lane.set(where(stays, lane.get() + LANES, h.like(0)))
            at.set(at.get() + where(stays, 0, width.step))
            out_at.set(out_at.get() + where(stays, 0, width.out_step))
