"""The CPU back end. `tiles` pools any geometry, and `two_by_two` is a shortcut for the commonest."""

import ctypes
import functools
import math
import mmap
import sys

import numpy as np
import torch
from torch import Tensor

from rankpool.ops.numba import tile_plan, tiles, two_by_two
from rankpool.ops.numba.launch import Kernel
from rankpool.ops.problem import Problem

MOST_CHUNKS = 256
LEAST_CHUNK_WORK = 1 << 14  # cells of windows; less is not worth waking a thread for
FRESH_MAPPING_BYTES = 32 << 20  # from this size on, glibc maps new pages for every allocation


def forward(problem: Problem, x: Tensor, order: Tensor | None, table: Tensor, out: Tensor) -> None:
    kernel = _kernel(problem, order is not None, "forward")
    _ask_for_huge_pages(out)
    ranked = x if order is None else order
    kernel(
        x.data_ptr(), ranked.data_ptr(), table.data_ptr(), out.data_ptr(), 0, order is not None, 0
    )


def backward(
    problem: Problem,
    x: Tensor,
    order: Tensor | None,
    table: Tensor,
    grad_out: Tensor,
    grad_x: Tensor,
    grad_table: Tensor,
) -> None:
    kernel = _kernel(problem, order is not None, "backward")
    _ask_for_huge_pages(grad_x)
    totals = np.zeros((kernel.chunks, *grad_table.shape))
    ranked = x if order is None else order
    kernel(
        x.data_ptr(),
        ranked.data_ptr(),
        table.data_ptr(),
        grad_out.data_ptr(),
        grad_x.data_ptr(),
        order is not None,
        totals.ctypes.data,
    )
    with np.errstate(all="ignore"):
        grad_table.numpy()[...] = totals.sum(0)


@functools.lru_cache(maxsize=512)
def _kernel(problem: Problem, has_order: bool, direction: str) -> Kernel:
    shortcut = two_by_two.suits(problem) and not has_order
    plan = two_by_two.make_plan(problem) if shortcut else tile_plan.make_plan(problem, has_order)
    table_size = math.prod(problem.table_shape)
    work = math.prod(problem.output_layout[0]) * problem.window.cells
    # Every chunk keeps a gradient of the table, and together they should stay small.
    affordable = max(math.prod(problem.input_layout[0]) // 32, 1 << 16) // table_size
    chunks = max(1, min(plan.tasks, MOST_CHUNKS, work // LEAST_CHUNK_WORK, max(affordable, 4)))
    task = getattr(two_by_two if shortcut else tiles, direction)
    return Kernel(task, problem.dtype, plan, table_size, chunks)


def _ask_for_huge_pages(tensor: Tensor) -> None:
    """Faulting a large result in by 4 KB pages takes longer than computing it. NumPy asks too."""
    if tensor.nbytes >= FRESH_MAPPING_BYTES and sys.platform == "linux":
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        length = ctypes.c_size_t(tensor.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
