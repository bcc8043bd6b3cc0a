"""The CPU back end.

`plan` cuts a problem into tasks, and `kernel` runs them on torch's threads. Each thread's `worker`
walks its tasks in `steps`, which split into `regions` of like windows. The pooling itself is in
`small_window` and `any_window`, written with the vectors of `simd`. `huge_window` stands apart.
"""

import ctypes
import functools
import mmap
import sys

from torch import Tensor

from rankpool.ops.geometry import whole_map
from rankpool.ops.numba import huge_window
from rankpool.ops.numba.kernel import Kernel
from rankpool.ops.problem import Problem

MOST_UNROLLED_CELLS = 27
HUGE_PAGES_FROM_BYTES = 4 << 20
_C_LIBRARY = ctypes.CDLL(None) if sys.platform == "linux" else None


def forward(problem: Problem, x: Tensor, order: Tensor | None, table: Tensor, out: Tensor) -> None:
    if huge_window.suits(problem):
        return huge_window.forward(problem, x, order, table, out)
    _ask_for_huge_pages(out)
    _run(problem, x, order, table, out.data_ptr())


def backward(
    problem: Problem,
    x: Tensor,
    order: Tensor | None,
    table: Tensor,
    grad_out: Tensor,
    grad_x: Tensor,
    grad_table: Tensor,
) -> None:
    if huge_window.suits(problem):
        return huge_window.backward(problem, x, order, table, grad_out, grad_x, grad_table)
    _ask_for_huge_pages(grad_x)
    _run(problem, x, order, table, grad_out.data_ptr(), grad_x.data_ptr(), grad_table.data_ptr())


def _run(
    problem: Problem, x: Tensor, order: Tensor | None, table: Tensor, out: int, *grads: int
) -> None:
    if problem.weight_sets > 1:
        table = table.view(problem.weight_sets, -1).T.contiguous()
    addresses = x.data_ptr(), (x if order is None else order).data_ptr(), table.data_ptr(), out
    quick = _quick_kernel(problem, bool(grads)) if order is None else None
    if quick is None or not quick.run(*addresses, *grads):
        _general_kernel(problem, bool(grads), order is not None).run(*addresses, *grads)


@functools.lru_cache(maxsize=512)
def _quick_kernel(problem: Problem, backward: bool) -> Kernel | None:
    window = problem.window
    # Global pooling would be unrolled anew for every size of map.
    is_global = window == whole_map(problem.size)
    if is_global or window.cells > MOST_UNROLLED_CELLS or 0 in problem.counts:
        return None
    return Kernel(problem, backward, unrolled=True, has_order=False)


@functools.lru_cache(maxsize=512)
def _general_kernel(problem: Problem, backward: bool, has_order: bool) -> Kernel:
    return Kernel(problem, backward, unrolled=False, has_order=has_order)


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """Faulting a large result in by 4 KB pages takes longer than computing it. NumPy asks too."""
    if tensor.nbytes >= HUGE_PAGES_FROM_BYTES and _C_LIBRARY:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        length = ctypes.c_size_t(tensor.nbytes - skipped)
        _C_LIBRARY.madvise(start, length, mmap.MADV_HUGEPAGE)
