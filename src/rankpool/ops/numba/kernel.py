"""A plan with its routines, ready to run on torch's own threads.

Numba's thread pool would compete with torch's for the cores, and is either unsafe across fork or
unsafe across Python threads. So the worker is a callback for `torch_parallel_for`, which is part of
torch's stable C interface.
"""

import ctypes
import struct
import sys
from pathlib import Path

import numpy as np
import torch

from rankpool.ops import sorting
from rankpool.ops.numba import any_window, copies, job, regions, sums, worker
from rankpool.ops.numba.encoding import sum_type
from rankpool.ops.numba.plan import make_plan, prefetch_offsets
from rankpool.ops.numba.routines import words
from rankpool.ops.numba.variant import Variant
from rankpool.ops.problem import Problem

_TORCH_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
_torch = ctypes.CDLL(
    str(Path(torch.__file__).parent / "lib" / _TORCH_LIBRARY.get(sys.platform, "libtorch_cpu.so"))
)
_parallel_for = _torch.torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]
_CALL = struct.Struct(f"{len(job.Call._fields)}Q")
_FINISH = struct.Struct(f"{len(sums.Finish._fields)}Q")
_BYTE = torch.empty(0, dtype=torch.uint8, device="cpu")


class Kernel:
    """One direction of one problem. If `unrolled`, it is quicker but needs finite values."""

    def __init__(self, problem: Problem, backward: bool, unrolled: bool, has_order: bool):
        plan = make_plan(problem, backward, unrolled, has_order)
        method, cells, wide = plan.method, problem.window.cells, sum_type(problem.dtype)
        self._ahead = np.array(prefetch_offsets(plan) if unrolled else [], np.int64)
        variant = Variant(
            dtype=wide if method.staged else problem.dtype,
            backward=backward,
            shared=method.sets == 1,
            overlapping=backward and bool(method.overlapping),
            flat=unrolled and bool(method.flat),
            whole=bool(method.whole),
            spacing=method.spacing,
            bundle=method.bundle,
            prefetches=len(self._ahead),
            has_order=has_order,
        )
        self._by_count = np.empty((len(problem.counts), 3), np.int64)
        for row, count in enumerate(problem.counts):
            routine = regions.routine(variant._replace(cells=count if unrolled else 0))
            self._by_count[-1 - row] = count, routine.address, row * cells  # the usual count first
        blocks = -(-cells // any_window.block_size(variant))
        self._passes = np.array(sorting.merge_passes(blocks), np.int64)
        copy_in = copy_out = 0
        if method.staged:
            copy_in = copies.routine("transpose in", problem.dtype).address
            copy_out = copies.routine("transpose out", problem.dtype).address
        elif backward and method.overlapping:
            copy_out = copies.routine("straight out", problem.dtype).address
        links = job.Links(
            by_count=self._by_count.ctypes.data,
            copy_in=copy_in,
            copy_out=copy_out,
            flush=sums.flush_routine(wide).address if backward else 0,
            ahead=self._ahead.ctypes.data,
            passes=self._passes.ctypes.data,
            pass_count=len(self._passes),
        )
        self._words = np.array(words((plan, links)), np.int64).tobytes()
        self._work = worker.routine().address
        self._finish = sums.finish_routine(wide).ctypes if backward else None
        self._totals_shape = plan.cuts.chunks, method.entries, method.sets
        self._totals_bytes = plan.cuts.chunks * method.entries * method.sets * 8 * backward
        self._scratch_bytes = plan.scratch.end

    def run(
        self, x: int, order: int, table: int, out: int, grad_x: int = 0, grad_table: int = 0
    ) -> bool:
        """Pool the tensors at these addresses, and return whether all seemed finite."""
        workers = min(self._totals_shape[0], torch.get_num_threads())
        memory = _BYTE.new_empty(workers * self._scratch_bytes + self._totals_bytes)
        scratch = memory.data_ptr()
        totals = scratch + workers * self._scratch_bytes
        not_finite = ctypes.c_int64()
        flag = ctypes.addressof(not_finite)
        call = _CALL.pack(x, order, table, out, grad_x, flag, totals, scratch, workers)
        _parallel_for(0, workers, 1, self._work, call + self._words)
        if self._finish is not None:
            self._finish(_FINISH.pack(totals, grad_table, flag, *self._totals_shape))
        return not not_finite.value
