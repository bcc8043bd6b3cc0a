"""Between the weight table and the kernels' buffers, which hold one vector per table entry."""

from typing import Any

from rankpool.ops.numba.simd import (
    FLOAT64,
    LANES,
    Pointer,
    Value,
    advance,
    first_lanes,
    jit,
    sum_lanes,
    traced,
    where,
)


@traced
def clear(buffer: Pointer, index: Value) -> None:
    buffer[index] = buffer[index].like(0)


@jit
def share_weights(table: Any, entries: int, weights: Any) -> None:
    """Give every lane the same weights."""
    for entry in range(entries):
        _broadcast(table, weights, entry)


@jit
def add_shared_gradient(grad_weights: Any, entries: int, lanes: int, totals: Any) -> None:
    """Add the first lanes' gradients to one set of float64 totals."""
    for entry in range(entries):
        _add_lanes(grad_weights, entry, lanes, totals)


@jit
def spread_weights(table: Any, entries: int, sets: int, first: int, weights: Any) -> None:
    """Give each lane its channel's weights, counting from channel `first`."""
    for lane in range(LANES):
        own = advance(table, (first + lane) % sets * entries)
        for entry in range(entries):
            weights[entry * LANES + lane] = own[entry]


@jit
def add_spread_gradient(
    grad_weights: Any, entries: int, sets: int, first: int, lanes: int, totals: Any
) -> None:
    """Add each lane's gradient to its channel's float64 totals."""
    for lane in range(lanes):
        own = advance(totals, (first + lane) % sets * entries)
        for entry in range(entries):
            own[entry] += grad_weights[entry * LANES + lane]


@traced
def _broadcast(table: Pointer, weights: Pointer, entry: Value) -> None:
    weights[entry] = (table + entry).scalar().broadcast()


@traced
def _add_lanes(grad_weights: Pointer, entry: Value, lanes: Value, totals: Pointer) -> None:
    sums = grad_weights[entry]
    sums = where(first_lanes(lanes), sums, sums.like(0)).convert("fpext", FLOAT64)
    total = totals + entry
    total.set_scalar(total.scalar() + sum_lanes(sums))
