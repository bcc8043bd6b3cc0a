"""Pools one window per lane in registers, by code unrolled for the number of cells.

It is right for finite values only. Anything else shows as a NaN in the output, or as a weight
gradient that is not finite, and the caller then starts again with `any_window`.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from rankpool.ops import sorting
from rankpool.ops.numba.encoding import largest, read, write
from rankpool.ops.numba.simd import (
    LANES,
    Operand,
    Pointer,
    Value,
    Variable,
    any_lane,
    any_nan,
    can_permute,
    maximum,
    minimum,
    multiply_add,
    opaque,
    ordered,
    permute,
    shuffle,
    where,
)
from rankpool.ops.numba.variant import Variant, each_vector

MOST_COUNTED_CELLS = 12  # for more, two sorts take less time than all the pairs
PLACE_BITS = 5
PLACES = (1 << PLACE_BITS) - 1


def forward(variant: Variant, region: Any) -> None:
    with each_vector(region) as (at, out_at, lane):
        count = variant.lanes_left(region, lane)
        _prefetch(variant, region, region.x + at, lane)
        cells = _read_cells(variant, _places(variant, region, region.x + at, lane), count)
        ranked = sorting.sort(cells, ordered)
        total = ranked[0] * variant.weight(region, 0, lane)
        for rank in range(1, variant.cells):
            total = multiply_add(ranked[rank], variant.weight(region, rank, lane), total)
        write(region.out + out_at + lane, total, count)
        with at.builder.if_then(any_nan(total).llvm, likely=False):
            region.not_finite.set_scalar(at.like(1))


def backward(variant: Variant, region: Any) -> None:
    # Shared weights have few enough sums to keep in registers.
    sums = [Variable(region.sums[rank]) for rank in range(variant.cells) if variant.shared]
    up, down = (opaque(region.sums[0].as_bits().like(change)) for change in (1, -1))
    with each_vector(region) as (at, out_at, lane):
        count = variant.lanes_left(region, lane)
        _prefetch(variant, region, region.x + at, lane)
        _prefetch(variant, region, region.coming_grad_x + at, lane)
        cells = _read_cells(variant, _places(variant, region, region.x + at, lane), count)
        grad = read(region.out + out_at + lane, count)
        ranked = sorting.sort(cells, ordered)
        shares = _weights_of(variant, region, lane, _ranks(cells, ranked, up, down))
        _write_grads(
            variant, _places(variant, region, region.grad_x + at, lane), count, grad, shares
        )
        for rank, value in enumerate(ranked):
            if variant.shared:
                sums[rank].set(multiply_add(grad, value, sums[rank].get()))
            else:
                variant.add_to_sums(region, rank, lane, grad, value)
    for rank, total in enumerate(sums):
        region.sums[rank] = total.get()


def _places(variant: Variant, region: Any, window: Pointer, lane: Value) -> list[Pointer]:
    """Where the first lane's cells lie: one place for each bundle of adjacent cells."""
    first = window + lane * variant.spacing
    cells = range(0, variant.cells, variant.bundle)
    return [first + (region.offsets + cell).scalar() for cell in cells]


def _pieces(variant: Variant, place: Pointer, count: Value) -> list[tuple[Pointer, Value]]:
    """The vectors of memory that hold a bundle's lanes, and how many elements of each matter."""
    elements = (count - 1) * variant.spacing + variant.bundle
    return [(place + start, elements - start) for start in range(0, variant.spacing * LANES, LANES)]


def _read_cells(variant: Variant, places: list[Pointer], count: Value) -> list[Value]:
    cells = []
    for place in places:
        vectors = [read(*piece) for piece in _pieces(variant, place, count)]
        for cell in range(variant.bundle):
            cells.append(shuffle(vectors, range(cell, variant.spacing * LANES, variant.spacing)))
    return cells


def _write_grads(
    variant: Variant, places: list[Pointer], count: Value, grad: Value, shares: list[Value]
) -> None:
    pieces = [piece for place in places for piece in _pieces(variant, place, count)]
    # Adding to zero turns a product of -0 into the +0 that max pooling gives.
    before: Iterable[Operand] = (place.load(n) if variant.overlapping else 0 for place, n in pieces)
    if not variant.flat:  # then no two pieces overlap, and the loads need not wait for the stores
        before = list(before)
    grads = _spread(variant, [grad] * variant.bundle) * len(places)
    bundles = range(0, variant.cells, variant.bundle)
    shares = [s for cell in bundles for s in _spread(variant, shares[cell : cell + variant.bundle])]
    for (place, n), upstream, share, earlier in zip(pieces, grads, shares, before, strict=True):
        write(place, multiply_add(upstream, share, earlier), n)


def _spread(variant: Variant, bundle: list[Value]) -> list[Value]:
    """A bundle's lanes as they lie in memory, with zeros between the windows."""
    sources = bundle + [bundle[0].like(0)] * (variant.spacing - variant.bundle)
    picks = [cell * LANES + lane for lane in range(LANES) for cell in range(variant.spacing)]
    return [shuffle(sources, picks[start : start + LANES]) for start in range(0, len(picks), LANES)]


def _prefetch(variant: Variant, region: Any, window: Pointer, lane: Value) -> None:
    """The hardware does not follow so many streams, and would leave half the bandwidth unused."""
    first = window + lane * variant.spacing
    for index in range(variant.prefetches):
        (first + (region.ahead + index).scalar()).prefetch()


def _ranks(cells: list[Value], ranked: list[Value], up: Value, down: Value) -> list[Value]:
    """Each cell's rank, in its lowest PLACE_BITS bits. Of equal cells, the earlier comes first."""
    if len(cells) <= MOST_COUNTED_CELLS:
        return _counted_ranks(cells, up, down)
    ranks = [Variable(rank) for rank in _sorted_ranks(cells)]
    # Seldom, two values differ in no bits but those that the sort has overwritten.
    gaps = ((a.as_bits() ^ b.as_bits()) - 1 & largest(up) for a, b in itertools.pairwise(ranked))
    is_close = any_lane(functools.reduce(minimum, gaps) < PLACES)
    with up.builder.if_then(is_close.llvm, likely=False):
        for rank, counted in zip(ranks, _counted_ranks(cells, up, down), strict=True):
            rank.set(counted)
    return [rank.get() for rank in ranks]


def _sorted_ranks(cells: list[Value]) -> list[Value]:
    """Sort the values with their places in their last bits, then the places with their ranks."""

    def in_order(a: Value, b: Value) -> tuple[Value, Value]:
        return maximum(a, b), minimum(a, b)

    keys = []
    for place, cell in enumerate(cells):
        bits = (cell + 0.0).as_bits()  # -0 becomes +0
        keys.append((bits ^ bits >> bits.element.width - 1 & largest(bits) | PLACES) ^ place)
    keys = sorting.sort(keys, in_order)
    return sorting.sort([(key & PLACES) << PLACE_BITS | r for r, key in enumerate(keys)], in_order)


def _counted_ranks(cells: list[Value], up: Value, down: Value) -> list[Value]:
    """Pair by pair.

    `up` and `down` are 1 and -1. If LLVM knew that, it would spend one more instruction per pair.
    """
    ranks = [up.like(index) for index in range(len(cells))]
    for early, late in itertools.combinations(range(len(cells)), 2):
        overtakes = cells[late] > cells[early]
        ranks[early] = where(overtakes, ranks[early] + up, ranks[early])
        ranks[late] = where(overtakes, ranks[late] + down, ranks[late])
    return ranks


def _weights_of(variant: Variant, region: Any, lane: Value, ranks: list[Value]) -> list[Value]:
    if variant.shared and can_permute(ranks[0], variant.cells):
        low, high = [(region.weights + at).load(lane.like(variant.cells - at)) for at in (0, LANES)]
        return [permute(low, high if variant.cells > LANES else low, rank) for rank in ranks]
    weights = [variant.weight(region, rank, lane) for rank in range(variant.cells)]
    return [_pick(weights, rank) for rank in ranks]


def _pick(choices: list[Value], index: Value) -> Value:
    """choices[index] in each lane, by a tree of selects."""
    if len(choices) == 1:
        return choices[0]
    half = 1 << (len(choices) - 1).bit_length() - 1
    return where(
        (index & half).equals(0), _pick(choices[:half], index), _pick(choices[half:], index)
    )
