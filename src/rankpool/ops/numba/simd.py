"""Vector arithmetic for Numba kernels.

Numba's loop vectoriser gives up on sorting networks, short rows and half types. So the innermost
steps are `@traced` functions instead: they run once, at compile time, on symbolic values, and each
operator emits one LLVM instruction over `LANES` elements. Their Python loops unroll, as in Triton.
Only generic LLVM instructions are used, so the kernels run on any CPU that Numba supports.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

CPU_FEATURES = numba.config.CPU_FEATURES
if CPU_FEATURES is None:
    CPU_FEATURES = get_host_cpu_features()
LANES = 16 if "+avx512f" in CPU_FEATURES else 8

INT16, INT32, INT64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOAT32, FLOAT64 = ir.FloatType(), ir.DoubleType()

# Loops around the traced steps. They allocate nothing and cannot raise.
JIT_OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
jit: Callable[[Callable[..., Any]], Any] = numba.njit(**JIT_OPTIONS)


def _operator(on_integers: str, on_floats: str = "") -> Callable[[Value, Operand], Value]:
    def emit(self: Value, other: Operand) -> Value:
        instruction = getattr(self.builder, on_floats if self.is_float else on_integers)
        return self.emitted(instruction(self.llvm, self.like(other).llvm))

    return emit


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def emit(self: Value, other: Operand) -> Value:
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.emitted(compare(symbol, self.llvm, self.like(other).llvm))

    return emit


@dataclass(frozen=True, eq=False)
class Value:
    """A symbolic scalar or vector. Integers are signed, and comparisons give masks."""

    builder: ir.IRBuilder
    llvm: ir.Value

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    equals = _comparison("==")

    def __neg__(self) -> Value:
        return self.like(0) - self

    @property
    def element(self) -> ir.Type:
        return getattr(self.llvm.type, "element", self.llvm.type)

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    def emitted(self, llvm: ir.Value) -> Value:
        return Value(self.builder, llvm)

    def like(self, other: Operand) -> Value:
        """`other`, with a Python number turned into a constant of this value's type."""
        if isinstance(other, Value):
            return other
        lanes = getattr(self.llvm.type, "count", None)
        return self.emitted(self.llvm.type([self.element(other)] * lanes if lanes else other))

    def convert(self, instruction: str, element: ir.Type) -> Value:
        """This vector after one of LLVM's conversions, such as "zext"."""
        return self.emitted(getattr(self.builder, instruction)(self.llvm, _vector(element)))

    def as_bits(self) -> Value:
        return self.convert("bitcast", INT32 if self.element == FLOAT32 else INT64)

    def as_float(self) -> Value:
        return self.convert("bitcast", FLOAT32 if self.element == INT32 else FLOAT64)

    def lane(self, index: int) -> Value:
        return self.emitted(self.builder.extract_element(self.llvm, INT32(index)))

    def broadcast(self) -> Value:
        """This scalar in every lane."""
        first = self.builder.insert_element(_vector(self.llvm.type)(None), self.llvm, INT32(0))
        return shuffle(self.emitted(first), self.emitted(first), [0] * LANES)


Operand = Value | float


def where(mask: Value, chosen: Operand, otherwise: Value) -> Value:
    return mask.emitted(mask.builder.select(mask.llvm, otherwise.like(chosen).llvm, otherwise.llvm))


def minimum(a: Value, b: Operand) -> Value:
    return where(a > b, b, a)


def maximum(a: Value, b: Operand) -> Value:
    return where(a < b, b, a)


def multiply_add(a: Value, b: Value, c: Operand) -> Value:
    """a * b + c, as one instruction where the CPU has it."""
    name = f"llvm.fmuladd.{_suffix(a.element)}"
    return a.emitted(_call(a.builder, name, a.llvm.type, a.llvm, b.llvm, a.like(c).llvm))


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """The given lanes of a and b laid end to end."""
    return a.emitted(a.builder.shuffle_vector(a.llvm, b.llvm, _vector(INT32)(list(picks))))


def interleave(a: Value, b: Value) -> tuple[Value, Value]:
    """a0 b0 a1 b1 ..., as two vectors."""
    picks = [lane + side * LANES for lane in range(LANES) for side in (0, 1)]
    return shuffle(a, b, picks[:LANES]), shuffle(a, b, picks[LANES:])


def deinterleave(a: Value, b: Value) -> tuple[Value, Value]:
    """The even and the odd lanes of a and b laid end to end."""
    return shuffle(a, b, range(0, 2 * LANES, 2)), shuffle(a, b, range(1, 2 * LANES, 2))


def transpose(rows: list[Value]) -> list[Value]:
    """The columns of a square of LANES vectors."""
    half = LANES // 2
    for _ in range(half.bit_length()):
        rows = [row for i in range(half) for row in interleave(rows[i], rows[i + half])]
    return rows


def first_lanes(count: Value) -> Value:
    """The mask of the lanes below the scalar `count`."""
    small = count.emitted(count.builder.trunc(minimum(count, LANES).llvm, INT32))
    return count.emitted(_vector(INT32)(list(range(LANES)))) < small.broadcast()


def sum_lanes(vector: Value) -> Value:
    """The scalar sum of a vector, added up in a fixed order."""
    for level in range(1, LANES.bit_length()):
        vector += shuffle(vector, vector, [lane ^ (LANES >> level) for lane in range(LANES)])
    return vector.lane(0)


@dataclass(frozen=True, eq=False)
class Pointer:
    """A symbolic address. `pointer[i]` is the i-th whole vector, and `pointer + i` moves by elements."""

    builder: ir.IRBuilder
    llvm: ir.Value
    dtype: types.Type
    element: ir.Type

    def __add__(self, offset: Operand) -> Pointer:
        index = offset.llvm if isinstance(offset, Value) else INT64(offset)
        moved = self.builder.gep(self.llvm, [index])
        return Pointer(self.builder, moved, self.dtype, self.element)

    def __getitem__(self, index: Operand) -> Value:
        return Value(self.builder, self.builder.load((self + index * LANES)._as_vector(), align=1))

    def __setitem__(self, index: Operand, value: Value) -> None:
        self.builder.store(value.llvm, (self + index * LANES)._as_vector(), align=1)

    def scalar(self) -> Value:
        return Value(self.builder, self.builder.load(self.llvm))

    def set_scalar(self, value: Value) -> None:
        self.builder.store(value.llvm, self.llvm)

    def load(self, count: Value) -> Value:
        """Up to `count` elements, then zeros. Memory past them is not touched."""
        kind = _vector(self.element)
        result = cgutils.alloca_once(self.builder, kind)
        with self.builder.if_else((count < LANES).llvm) as (partial, whole):
            with partial:
                name = f"llvm.masked.load.{_suffix(self.element)}.p0"
                arguments = self._as_vector(), INT32(1), first_lanes(count).llvm, kind(None)
                self.builder.store(_call(self.builder, name, kind, *arguments), result)
            with whole:
                self.builder.store(self[0].llvm, result)
        return Value(self.builder, self.builder.load(result))

    def store(self, value: Value, count: Value) -> None:
        """Write up to `count` elements."""
        with self.builder.if_else((count < LANES).llvm) as (partial, whole):
            with partial:
                name = f"llvm.masked.store.{_suffix(self.element)}.p0"
                arguments = value.llvm, self._as_vector(), INT32(1), first_lanes(count).llvm
                _call(self.builder, name, ir.VoidType(), *arguments)
            with whole:
                self[0] = value

    def _as_vector(self) -> ir.Value:
        return self.builder.bitcast(self.llvm, _vector(self.element).as_pointer())


def traced(function: Callable[..., None]) -> Any:
    """Let jitted code call a function of `Value`s, `Pointer`s and tuples of them."""

    def typer(typing_context: Any, *arguments: types.Type) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            function(*_symbolic(context, builder, signature.args[0], values[0]))
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(arguments)), emit

    typer.__name__ = function.__name__
    return intrinsic(typer)


@intrinsic
def advance(typing_context: Any, pointer: types.CPointer, elements: types.Integer) -> Any:
    """`pointer + elements` in jitted code."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return pointer(pointer, types.int64), emit


def _symbolic(context: Any, builder: ir.IRBuilder, kind: types.Type, llvm: ir.Value) -> Any:
    if isinstance(kind, types.BaseTuple):
        members = zip(kind, cgutils.unpack_tuple(builder, llvm), strict=True)
        return tuple(_symbolic(context, builder, *member) for member in members)
    if isinstance(kind, types.CPointer):
        return Pointer(builder, llvm, kind.dtype, context.get_data_type(kind.dtype))
    return Value(builder, llvm)


def _vector(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, LANES)


def _suffix(element: ir.Type) -> str:
    return f"v{LANES}{element.intrinsic_name}"


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)
