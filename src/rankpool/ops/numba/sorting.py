"""Pooling one window per lane, by sorting networks.

Small windows are sorted in registers, by a network unrolled for their number of cells. Any other
window is sorted in memory, by loops that serve every size. Buffers hold one vector per cell or rank,
and keys are stored in them bit for bit.
"""

from collections.abc import Sequence
from typing import Any

from rankpool.ops.numba.encoding import from_key
from rankpool.ops.numba.simd import (
    INT32,
    INT64,
    LANES,
    Pointer,
    Value,
    jit,
    maximum,
    minimum,
    multiply_add,
    traced,
    where,
)


def merge_passes(cells: int) -> list[tuple[int, int, int]]:
    """Batcher's merge exchange, as passes (bit, match, distance).

    A pass orders the pairs (i, i + distance) for which i & bit == match.
    """
    powers = [1 << level for level in reversed(range((cells - 1).bit_length()))]
    passes = []
    for bit in powers:
        passes.append((bit, 0, bit))
        passes.extend((bit, bit, larger - bit) for larger in powers if larger > bit)
    return passes


def pool_in_registers(keys: Sequence[Value], weights: Pointer) -> Value:
    """The weighted sum of the sorted keys' values."""
    keys = list(keys)
    for bit, match, distance in merge_passes(len(keys)):
        for i in range(len(keys) - distance):
            if i & bit == match:
                j = i + distance
                keys[i], keys[j] = maximum(keys[i], keys[j]), minimum(keys[i], keys[j])
    total = weights[0].like(0)
    for rank, key in enumerate(keys):
        total = multiply_add(from_key(key, weights[rank]), weights[rank], total)
    return total


def unpool_in_registers(
    keys: Sequence[Value], weights: Pointer, grad: Value, grad_weights: Pointer
) -> list[Value]:
    """Add to the weights' gradient, and return the weight that each cell had."""
    keys = list(keys)
    exchanges = []
    # Only neighbours are exchanged, because any shorter network reorders ties.
    for sweep in range(len(keys)):
        for i in range(sweep % 2, len(keys) - 1, 2):
            exchanges.append((i, keys[i + 1] > keys[i]))
            keys[i], keys[i + 1] = maximum(keys[i], keys[i + 1]), minimum(keys[i], keys[i + 1])
    shares = [weights[rank] for rank in range(len(keys))]
    for rank, key in enumerate(keys):
        grad_weights[rank] = multiply_add(grad, from_key(key, shares[rank]), grad_weights[rank])
    for i, swapped in reversed(exchanges):
        shares[i], shares[i + 1] = _swap(swapped, shares[i], shares[i + 1])
    return shares


def _swap(mask: Value, a: Value, b: Value) -> tuple[Value, Value]:
    return where(mask, b, a), where(mask, a, b)


@traced
def pool_small(keys: Pointer, offsets: Sequence[Value], weights: Pointer, out: Pointer) -> None:
    out[0] = pool_in_registers([keys[offset].as_bits() for offset in offsets], weights)


@traced
def unpool_small(
    keys: Pointer,
    offsets: Sequence[Value],
    weights: Pointer,
    grad_out: Pointer,
    grads: Pointer,
    grad_weights: Pointer,
) -> None:
    grad = from_key(grad_out[0].as_bits())
    cells = [keys[offset].as_bits() for offset in offsets]
    shares = unpool_in_registers(cells, weights, grad, grad_weights)
    for offset, share in zip(offsets, shares, strict=True):
        grads[offset] = multiply_add(grad, share, grads[offset])


@jit
def sort_large(keys: Any, offsets: Any, plan: Any, ranked: Any, origins: Any, track: bool) -> None:
    """Sort a window's keys into `ranked`. With `track`, `origins` gets each rank's offset."""
    for cell in range(plan.cells):
        _begin(keys, offsets[cell], ranked, origins, cell)
    for step in range(plan.pass_count):
        bit, match, distance = (
            plan.passes[3 * step],
            plan.passes[3 * step + 1],
            plan.passes[3 * step + 2],
        )
        i = match
        while i + distance < plan.cells:
            if track:
                _exchange_tracked(ranked, origins, i, i + distance)
            else:
                _exchange(ranked, i, i + distance)
            i = ((i | bit) + 1) & ~bit | match  # the next i with i & bit == match


@traced
def _begin(keys: Pointer, offset: Value, ranked: Pointer, origins: Pointer, cell: Value) -> None:
    ranked[cell] = keys[offset]
    origins[cell] = offset.broadcast().convert("trunc", keys[0].as_bits().element).as_float()


@traced
def _exchange(ranked: Pointer, i: Value, j: Value) -> None:
    a, b = ranked[i].as_bits(), ranked[j].as_bits()
    ranked[i], ranked[j] = maximum(a, b).as_float(), minimum(a, b).as_float()


@traced
def _exchange_tracked(ranked: Pointer, origins: Pointer, i: Value, j: Value) -> None:
    a, b = ranked[i].as_bits(), ranked[j].as_bits()
    earlier = origins[j].as_bits() < origins[i].as_bits()
    origins[i], origins[j] = _swap((b > a) | b.equals(a) & earlier, origins[i], origins[j])
    ranked[i], ranked[j] = maximum(a, b).as_float(), minimum(a, b).as_float()


def _cell_of_each_lane(buffer: Pointer, origin: Value) -> list[Pointer]:
    offsets = origin.as_bits()
    if offsets.element == INT32:
        offsets = offsets.convert("sext", INT64)
    return [buffer + (offsets.lane(lane) * LANES + lane) for lane in range(LANES)]


@traced
def take_rank(values: Pointer, origins: Pointer, ranked: Pointer, rank: Value) -> None:
    """Replace a rank's key by that of `values` in the same cell."""
    for lane, cell in enumerate(_cell_of_each_lane(values, origins[rank])):
        (ranked + (rank * LANES + lane)).set_scalar(cell.scalar())


@traced
def pool_rank(ranked: Pointer, rank: Value, weights: Pointer, out: Pointer) -> None:
    out[0] = multiply_add(from_key(ranked[rank].as_bits(), weights[rank]), weights[rank], out[0])


@traced
def unpool_rank(
    ranked: Pointer,
    origins: Pointer,
    rank: Value,
    weights: Pointer,
    grad_out: Pointer,
    grads: Pointer,
    grad_weights: Pointer,
) -> None:
    grad = from_key(grad_out[0].as_bits())
    value = from_key(ranked[rank].as_bits(), weights[rank])
    grad_weights[rank] = multiply_add(grad, value, grad_weights[rank])
    share = grad * weights[rank]
    for lane, cell in enumerate(_cell_of_each_lane(grads, origins[rank])):
        cell.set_scalar(cell.scalar() + share.lane(lane))
