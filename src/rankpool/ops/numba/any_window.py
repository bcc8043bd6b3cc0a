"""Pools one window per lane in memory: any number of cells, with NaN and infinities.

Blocks of cells are sorted in registers, and a network then merges pairs of blocks. Where it matters
which cell a rank came from, each key is sorted together with its cell's number, which breaks ties.
"""

from typing import Any

import torch

from rankpool.ops import sorting
from rankpool.ops.numba.encoding import from_key, lowest_key, read, to_key, write
from rankpool.ops.numba.simd import (
    INT32,
    INT64,
    LANES,
    Pointer,
    Value,
    Variable,
    gather,
    loop,
    maximum,
    minimum,
    multiply_add,
    where,
)
from rankpool.ops.numba.variant import Variant, each_vector

# What is sorted: a key alone, a 32-bit key packed with its tag, or a 64-bit key and its tag.
# The tag is the complement of the cell's number, so that the larger entry always ranks first.
Entry = tuple[Value, ...]
LARGEST_BLOCK = 8


def block_size(variant: Variant) -> int:
    """Two blocks of entries should fit the registers."""
    return LARGEST_BLOCK // 2 if _is_tagged(variant) else LARGEST_BLOCK


def forward(variant: Variant, region: Any) -> None:
    with each_vector(region) as (at, out_at, lane):
        ranking = _Ranking(variant, region, at, lane)
        total = Variable(ranking.by_cell[0].like(0))
        with loop(region.cells) as rank:
            weight = variant.weight(region, rank, lane)
            total.set(multiply_add(from_key(ranking.key(rank), weight), weight, total.get()))
        write(region.out + out_at + lane, total.get(), variant.lanes_left(region, lane))


def backward(variant: Variant, region: Any) -> None:
    with each_vector(region) as (at, out_at, lane):
        count = variant.lanes_left(region, lane)
        ranking = _Ranking(variant, region, at, lane)
        grad = read(region.out + out_at + lane, count)
        with loop(region.cells) as rank:
            weight = variant.weight(region, rank, lane)
            variant.add_to_sums(region, rank, lane, grad, from_key(ranking.key(rank), weight))
        with loop(region.cells) as rank:
            weight = variant.weight(region, rank, lane)
            for index, cell in enumerate(ranking.origins(rank)):
                cell.set_scalar(weight.lane(index))
        with loop(region.cells) as number:
            place = region.grad_x + at + lane + (region.offsets + number).scalar()
            before = place.load(count) if variant.overlapping else 0
            write(place, multiply_add(grad, ranking.by_cell[number], before), count)


class _Ranking:
    """A window's sorted entries, beside a spare buffer with one vector per cell."""

    def __init__(self, variant: Variant, region: Any, at: Value, lane: Value):
        self._variant, self._block = variant, block_size(variant)
        self.by_cell: Pointer = region.ranked
        wide_keys = variant.dtype == torch.float64
        self._is_packed = _is_tagged(variant) and not wide_keys
        self._width = 2 if _is_tagged(variant) and wide_keys else 1
        word = INT64 if _is_tagged(variant) or wide_keys else INT32
        self._entries = (region.ranked + region.cells * LANES).viewed_as(word)

        def key_of(tensor: Pointer, number: Value) -> Value:
            place = tensor + at + lane + (region.offsets + number).scalar()
            return to_key(read(place, variant.lanes_left(region, lane)))

        blocks = (region.cells + self._block - 1) // self._block
        with loop(blocks) as block:
            entries = []
            for number in (block * self._block + i for i in range(self._block)):
                key = key_of(region.order, minimum(number, region.cells - 1))
                key = where(number < region.cells, key, lowest_key(key))
                entries.append(self._entry(key, number))
            self._store(block, sorting.sort(entries, _in_order))
        self._merge_blocks(region, blocks)
        if variant.has_order:
            with loop(region.cells) as number:
                self.by_cell[number] = key_of(region.x, number).as_float()

    def key(self, rank: Value) -> Value:
        """The key of x at a rank."""
        if self._variant.has_order:
            return gather(self.origins(rank)).as_bits()
        key = self._load(rank)[0]
        return (key >> 32).convert("trunc", INT32) if self._is_packed else key

    def origins(self, rank: Value) -> list[Pointer]:
        """For each lane, the place in `by_cell` of the cell that has a rank."""
        tags = self._entries + ((rank + 1) * self._width - 1) * LANES
        numbers = [((tags + lane).scalar() ^ -1) & 0xFFFFFFFF for lane in range(LANES)]
        return [self.by_cell + (number * LANES + lane) for lane, number in enumerate(numbers)]

    def _entry(self, key: Value, number: Value) -> Entry:
        if not _is_tagged(self._variant):
            return (key,)
        tag = (number ^ 0xFFFFFFFF).broadcast()
        return (key.convert("sext", INT64) << 32 | tag,) if self._is_packed else (key, tag)

    def _merge_blocks(self, region: Any, blocks: Value) -> None:
        with loop(region.pass_count) as step:
            bit, match, distance = [(region.passes + step * 3 + i).scalar() for i in range(3)]
            # How many i below blocks - distance have i & bit == match, and then the t-th of them.
            below = maximum(blocks - distance - match, 0)
            pairs = ((below & -(bit * 2)) >> 1) + minimum(below & (bit * 2 - 1), bit)
            with loop(pairs) as t:
                first = t + (t & -bit) + match
                a, b = (
                    [self._load(block * self._block + i) for i in range(self._block)]
                    for block in (first, first + distance)
                )
                merged = sorting.merge(a, b, _in_order)
                self._store(first, merged[: self._block])
                self._store(first + distance, merged[self._block :])

    def _load(self, index: Value) -> Entry:
        return tuple(self._entries[index * self._width + part] for part in range(self._width))

    def _store(self, block: Value, entries: list[Entry]) -> None:
        for i, vector in enumerate(vector for entry in entries for vector in entry):
            self._entries[block * (self._block * self._width) + i] = vector


def _is_tagged(variant: Variant) -> bool:
    return variant.backward or variant.has_order


def _in_order(a: Entry, b: Entry) -> tuple[Entry, Entry]:
    larger, smaller = maximum(a[0], b[0]), minimum(a[0], b[0])
    if len(a) == 1:
        return (larger,), (smaller,)
    swap = (b[0] > a[0]) | b[0].equals(a[0]) & (b[1] > a[1])
    return (larger, where(swap, b[1], a[1])), (smaller, where(swap, a[1], b[1]))
