"""Pools one window at a time with NumPy's sort, whose vectors run along the window.

The kernels sort a window in each lane. That wastes the lanes that a few maps leave empty, and a
vector of huge windows does not fit the cache.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankpool.ops.numba.encoding import sum_type
from rankpool.ops.numba.plan import make_plan
from rankpool.ops.numba.simd import LANES
from rankpool.ops.problem import Problem

LEAST_CELLS_PER_LANE = 1 << 12  # where this overtakes the kernels, on Zen 5


@functools.lru_cache(maxsize=512)
def suits(problem: Problem) -> bool:
    if problem.window.cells < LEAST_CELLS_PER_LANE or 0 in problem.counts:
        return False
    shape, cuts, method, _ = make_plan(problem, False, False, False)
    lanes = cuts.lanes * (shape.width.windows if method.flat else 1)
    return problem.window.cells >= LEAST_CELLS_PER_LANE * min(lanes, LANES)


def forward(problem: Problem, x: Tensor, order: Tensor | None, table: Tensor, out: Tensor) -> None:
    maps, rows = _array(x), _array(table).reshape(problem.table_shape)
    keys = None if order is None else _array(order)
    result = np.empty(out.shape, maps.dtype)

    def pool(plane: tuple[int, int]) -> None:
        for at, cells, row in _windows(problem, plane):
            values = maps[cells].ravel()
            ranked = np.sort(values)[::-1] if keys is None else values[_ranking(keys[cells])]
            weights = rows[row][: len(ranked)]
            result[at] = (_counted(ranked, weights) * weights).sum(dtype=np.float64)

    for _ in _for_each_plane(problem, pool):
        pass
    out.copy_(torch.from_numpy(result))


def backward(
    problem: Problem,
    x: Tensor,
    order: Tensor | None,
    table: Tensor,
    grad_out: Tensor,
    grad_x: Tensor,
    grad_table: Tensor,
) -> None:
    maps, rows, grads = _array(x), _array(table).reshape(problem.table_shape), _array(grad_out)
    keys = maps if order is None else _array(order)
    result, totals = np.zeros_like(maps), np.zeros(rows.shape)

    def unpool(plane: tuple[int, int]) -> tuple[int, np.ndarray]:
        sums = np.zeros(rows.shape[1:])
        for at, cells, row in _windows(problem, plane):
            ranking, window = _ranking(keys[cells]), maps[cells]
            weights, shares = rows[row][: window.size], np.empty(window.size, maps.dtype)
            shares[ranking] = grads[at] * weights
            result[cells] += shares.reshape(window.shape)
            sums[row[1], : window.size] += grads[at] * _counted(window.ravel()[ranking], weights)
        return plane[1] % problem.weight_sets, sums

    with np.errstate(all="ignore"):
        for weight_set, sums in _for_each_plane(problem, unpool):
            totals[weight_set] += sums
    grad_x.copy_(torch.from_numpy(result))
    grad_table.copy_(torch.from_numpy(totals).view(grad_table.shape))


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to(sum_type(tensor.dtype)).numpy()


def _for_each_plane(problem: Problem, work: Callable[[tuple[int, int]], Any]) -> Iterator[Any]:
    """The results come in order, so that their sum is the same on any number of threads."""
    planes = list(np.ndindex(problem.batch, problem.channels))
    threads, work = min(torch.get_num_threads(), len(planes)), np.errstate(all="ignore")(work)
    with ThreadPoolExecutor(threads) as executor:
        yield from executor.map(work, planes) if threads > 1 else map(work, planes)


def _windows(problem: Problem, plane: tuple[int, int]) -> Iterator[tuple[Any, Any, Any]]:
    """The index of each window in the output, of its real cells, and of its row in the table."""
    window, axes = problem.window, []
    for axis, count in enumerate(problem.output_size):
        starts = (i * window.stride[axis] - window.padding[axis] for i in range(count))
        gap, span, size = window.dilation[axis], window.span[axis], problem.size[axis]
        axes.append([range(max(at, at % gap), min(at + span, size), gap) for at in starts])
    for at, real in zip(np.ndindex(problem.output_size), itertools.product(*axes), strict=True):
        cells = (slice(along.start, along.stop, along.step) for along in real)
        row = problem.counts.index(np.prod([len(along) for along in real]))
        yield (*plane, *at), (*plane, *cells), (plane[1] % problem.weight_sets, row)


def _ranking(window: np.ndarray) -> np.ndarray:
    """The cells' numbers from the largest value down: NaN first, and ties in their order."""
    values = window.ravel()
    if values.dtype == np.float64:
        return values.size - 1 - values[::-1].argsort(kind="stable")[::-1]
    # Only plain sorts are vectorised, so each cell's number is packed under its key.
    bits = values.view(np.int32)
    magnitudes = bits & 0x7FFFFFFF
    falling = np.where(np.isnan(values), -0x7FFFFFFF, magnitudes * (-1 - 2 * (bits >> 31)))
    return np.sort(falling.astype(np.int64) << 32 | np.arange(values.size)) & 0xFFFFFFFF


def _counted(ranked: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A weight of zero drops an infinite value."""
    return np.where((weights == 0) & np.isinf(ranked), 0, ranked)
