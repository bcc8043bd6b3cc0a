"""Compiles kernels, caches them on disk, and runs them on torch's own threads.

Numba's thread pool would compete with torch's for the cores, and is either unsafe across fork or
unsafe across Python threads. So a kernel is a C callback for `torch_parallel_for`, which is part of
torch's stable C interface. Its one argument is a block of 8-byte words: a `Call`, then the plan.
"""

import ctypes
import functools
import hashlib
import struct
import sys
import types as python_types
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.core import types
from numba.extending import intrinsic

from rankpool.ops import geometry
from rankpool.ops.numba.encoding import STORAGE
from rankpool.ops.numba.simd import CPU_FEATURES, LANES, advance

_ALIGNMENT = 64
_TORCH_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}
_torch = ctypes.CDLL(
    str(Path(torch.__file__).parent / "lib" / _TORCH_LIBRARY.get(sys.platform, "libtorch_cpu.so"))
)
_parallel_for = _torch.torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]


class Call(NamedTuple):
    """The words that differ from call to call."""

    x: Any
    order: Any  # x, unless `has_order`
    table: Any
    out: Any  # its gradient, in the backward pass
    grad_x: Any
    has_order: Any
    totals: Any  # the table's gradient, per chunk
    scratch: Any  # per worker
    workers: Any


class Schedule(NamedTuple):
    """Tasks are dealt into chunks by the problem alone, and chunks to however many workers."""

    tasks: int
    chunks: int
    table_size: int
    scratch_size: int


_CALL = struct.Struct(f"{len(Call._fields)}Q")


class Kernel:
    """A task function bound to a plan."""

    def __init__(self, task: Any, dtype: torch.dtype, plan: Any, table_size: int, chunks: int):
        self.plan = plan  # keeps its arrays alive
        schedule = Schedule(plan.tasks, chunks, table_size, plan.scratch * LANES)
        self.words = np.array(_words((schedule, plan)), np.uint64).tobytes()
        self.chunks = chunks
        self.scratch_bytes = schedule.scratch_size * max(dtype.itemsize, 4)
        self.compiled = _compile(task, dtype, _type_of((schedule, plan)))

    def __call__(self, *words: int) -> None:
        """Run every task, given the words of a `Call` up to `totals`."""
        workers = min(self.chunks, torch.get_num_threads())
        scratch = torch.empty(workers * self.scratch_bytes, dtype=torch.uint8, device="cpu")
        block = _CALL.pack(*words, scratch.data_ptr(), workers) + self.words
        _parallel_for(0, workers, 1, self.compiled.address, block)


# `_compile` makes a copy of `_work` per kernel, with these two globals filled in.
_TASK: Any = None
_BLOCK: Any = None


def _work(first_worker: int, stop_worker: int, block: Any) -> None:
    call, (schedule, plan) = _read(block, _BLOCK)
    scratch = advance(call.scratch, first_worker * schedule.scratch_size)
    first = first_worker * schedule.chunks // call.workers
    for chunk in range(first, stop_worker * schedule.chunks // call.workers):
        totals = advance(call.totals, chunk * schedule.table_size)
        first = chunk * schedule.tasks // schedule.chunks
        for task in range(first, (chunk + 1) * schedule.tasks // schedule.chunks):
            _TASK(call, plan, task, scratch, totals)


@functools.cache
def _compile(task: Any, dtype: torch.dtype, plan_type: types.Type) -> Any:
    stored = types.CPointer(STORAGE[dtype])
    wide = types.CPointer(types.float64 if dtype == torch.float64 else types.float32)
    totals = types.CPointer(types.float64)
    call = Call(stored, stored, wide, stored, stored, types.int64, totals, wide, types.int64)
    block = types.Tuple([types.NamedTuple(call, Call), plan_type])
    work = python_types.FunctionType(_work.__code__, {**globals(), "_TASK": task, "_BLOCK": block})
    # Numba names its cache files after the function, and two processes that add to the same file
    # can mix up its entries. A name per kernel avoids that, and follows edits to any module here.
    identity = f"{task.__module__} {block} {CPU_FEATURES} {numba.__version__} {_sources()}"
    work.__qualname__ = f"{task.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    signature = types.void(types.int64, types.int64, types.voidptr)
    build = functools.partial(numba.cfunc, signature, _nrt=False, error_model="numpy")
    try:
        return build(cache=True)(work)
    except (RuntimeError, OSError):  # no folder can hold the cache
        return build(cache=False)(work)


@functools.cache
def _sources() -> str:
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(geometry.__file__)]
    return "".join(file.read_text(encoding="utf-8") for file in files)


@intrinsic
def _read(typing_context: Any, address: types.Type, kind: types.TypeRef) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        layout = context.get_value_type(kind.instance_type)
        return builder.load(builder.bitcast(values[0], layout.as_pointer()), align=1)

    return kind.instance_type(address, kind), emit


def _words(value: Any) -> list[int]:
    if isinstance(value, tuple):
        return [word for member in value for word in _words(member)]
    return [value.ctypes.data if isinstance(value, np.ndarray) else value]


def _type_of(value: Any) -> types.Type:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_type_of(member) for member in value], type(value))
    return types.CPointer(types.int64) if isinstance(value, np.ndarray) else types.int64
