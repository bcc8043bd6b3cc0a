"""The kernels' parts, as C functions that are compiled on first use and cached on disk.

A routine takes the address of a block of 8-byte words, laid out as a named tuple. Routines call one
another by address, so each is compiled once and a new window or dtype only adds the few it lacks.
"""

import functools
import hashlib
import pickle
import typing
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.caching import FunctionCache

from rankpool.ops import geometry, sorting
from rankpool.ops.numba.simd import COMPILE_OPTIONS, CPU_FEATURES, compiling, intrinsic

ONE_BLOCK = types.void(types.voidptr)


@compiling()
def compile_routine(
    function: Any, variant: object, signature: Any = ONE_BLOCK, **constants: Any
) -> Any:
    """Compile a copy of `function` that sees `constants` as globals. `variant` identifies them."""
    routine = FunctionType(function.__code__, {**function.__globals__, **constants})
    # Numba names cache files after the function, and processes that add to one file at the same
    # time can mix up its entries. A name per variant avoids that, and follows edits to any module.
    identity = f"{variant} {CPU_FEATURES} {numba.__version__} {_sources()}"
    routine.__qualname__ += "_" + hashlib.sha256(identity.encode()).hexdigest()[:16]
    try:
        try:
            return numba.cfunc(signature, cache=True, **COMPILE_OPTIONS)(routine)
        except (EOFError, pickle.UnpicklingError):  # a file of the cache was cut short
            FunctionCache(routine).flush()
            return numba.cfunc(signature, cache=True, **COMPILE_OPTIONS)(routine)
    except (RuntimeError, OSError):  # no folder can hold the cache
        return numba.cfunc(signature, **COMPILE_OPTIONS)(routine)


def block_type(block: Any, **pointees: types.Type) -> types.Type:
    """The Numba type of a named tuple of integers, in which the named fields are pointers."""
    members: list[types.Type] = []
    for name, annotation in typing.get_type_hints(block).items():
        if name in pointees:
            members.append(types.CPointer(pointees[name]))
        else:
            members.append(
                block_type(annotation) if hasattr(annotation, "_fields") else types.int64
            )
    return types.BaseTuple.from_types(members, block)


def words(block: tuple[Any, ...]) -> list[int]:
    """A block of nested tuples as it lies in memory."""
    return [word for item in block for word in (words(item) if isinstance(item, tuple) else [item])]


@intrinsic
def read_block(typing_context: Any, address: types.Type, kind: types.TypeRef) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        layout = context.get_value_type(kind.instance_type)
        return builder.load(builder.bitcast(values[0], layout.as_pointer()), align=1)

    return kind.instance_type(address, kind), emit


@intrinsic
def invoke(typing_context: Any, routine: types.Integer, block: types.BaseTuple) -> Any:
    """Call the routine at an address, from jitted code."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        address = cgutils.alloca_once_value(builder, values[1])
        function = ir.FunctionType(ir.VoidType(), [address.type])
        builder.call(builder.inttoptr(values[0], function.as_pointer()), [address])
        return context.get_dummy_value()

    return types.void(routine, block), emit


@functools.cache
def _sources() -> str:
    files = [
        *sorted(Path(__file__).parent.glob("*.py")),
        Path(geometry.__file__),
        Path(sorting.__file__),
    ]
    return "".join(file.read_text(encoding="utf-8") for file in files)
