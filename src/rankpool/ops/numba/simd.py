"""Vector arithmetic for Numba kernels.

Numba's loop vectoriser gives up on sorting networks, short rows and half types. So the innermost
steps are `@traced` functions instead: they run once, at compile time, on symbolic values, and each
operator emits one LLVM instruction over `LANES` elements. Their Python loops unroll, as in Triton.
AVX-512 has two shortcuts. All else is generic LLVM, which runs on any CPU that Numba supports.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numba.extending
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features
from numba.core.compiler_lock import global_compiler_lock

CPU_FEATURES = vars(numba.config)["CPU_FEATURES"]  # set by NUMBA_CPU_FEATURES
if CPU_FEATURES is None:
    CPU_FEATURES = get_host_cpu_features()
HAS_AVX512 = "+avx512bw" in CPU_FEATURES
LANES = 16 if HAS_AVX512 else 8

INT16, INT32, INT64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOAT16, FLOAT32, FLOAT64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()

# Loops around the traced steps. They allocate nothing and cannot raise.
COMPILE_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
intrinsic: Any = numba.extending.intrinsic  # its stubs describe the typer, not the call


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """NUMBA_DISABLE_JIT is for debugging one's own functions in Python, where ours cannot run."""
    settings = vars(numba.config)
    with global_compiler_lock:
        disabled, settings["DISABLE_JIT"] = settings["DISABLE_JIT"], 0
        try:
            yield
        finally:
            settings["DISABLE_JIT"] = disabled


jit: Any = compiling()(numba.njit(**COMPILE_OPTIONS, **_NO_WRAPPERS))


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
    __floordiv__ = _operator("sdiv")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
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
        return shuffle([self.emitted(first)], [0] * LANES)


Operand = Value | float


def where(mask: Value, chosen: Operand, otherwise: Value) -> Value:
    return mask.emitted(mask.builder.select(mask.llvm, otherwise.like(chosen).llvm, otherwise.llvm))


def minimum(a: Value, b: Operand) -> Value:
    return where(a > b, b, a)


def maximum(a: Value, b: Operand) -> Value:
    return where(a < b, b, a)


def ordered(a: Value, b: Value) -> tuple[Value, Value]:
    """The larger and the smaller of two floats. If one is NaN, both still come back."""
    if not HAS_AVX512 or a.element != FLOAT32:
        return where(a > b, a, b), where(b < a, b, a)
    # The three-way xor is one instruction, which runs on ports that comparisons leave idle.
    name, as_configured = "llvm.x86.avx512.max.ps.512", INT32(4)
    larger = a.emitted(_call(a.builder, name, a.llvm.type, a.llvm, b.llvm, as_configured))
    return larger, (a.as_bits() ^ b.as_bits() ^ larger.as_bits()).as_float()


def any_lane(mask: Value) -> Value:
    name = f"llvm.vector.reduce.or.v{LANES}i1"
    return mask.emitted(_call(mask.builder, name, ir.IntType(1), mask.llvm))


def any_nan(vector: Value) -> Value:
    return any_lane(vector.emitted(vector.builder.fcmp_unordered("uno", vector.llvm, vector.llvm)))


def can_permute(indices: Value, choices: int) -> bool:
    return HAS_AVX512 and indices.element == INT32 and choices <= 2 * LANES


def permute(low: Value, high: Value, indices: Value) -> Value:
    """The indexed lanes of low and high laid end to end, where `can_permute`."""
    name = "llvm.x86.avx512.vpermi2var.ps.512"
    return low.emitted(_call(low.builder, name, low.llvm.type, low.llvm, indices.llvm, high.llvm))


def multiply_add(a: Value, b: Value, c: Operand) -> Value:
    """a * b + c, as one instruction where the CPU has it."""
    name = f"llvm.fmuladd.{_suffix(a.element)}"
    return a.emitted(_call(a.builder, name, a.llvm.type, a.llvm, b.llvm, a.like(c).llvm))


def shuffle(vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    """The given lanes of some vectors laid end to end."""
    result, *others = vectors
    sources = [pick % LANES for pick in picks]
    for number, vector in enumerate(others or [result], start=1):
        mask = [
            LANES + pick % LANES if pick // LANES == number else source
            for source, pick in zip(sources, picks, strict=True)
        ]
        merged = result.builder.shuffle_vector(result.llvm, vector.llvm, _vector(INT32)(mask))
        result, sources = result.emitted(merged), list(range(LANES))
    return result


def transpose(rows: list[Value]) -> list[Value]:
    """The columns of a square of LANES vectors, by shuffles that are single cheap instructions."""
    quads = range(0, LANES, 4)
    # Squares of four by four are transposed in place, and then moved as wholes.
    stages = [
        [[quad + half + pick for quad in quads for pick in picks] for half in (0, 2)]
        for picks in ((0, LANES, 1, LANES + 1), (0, 1, LANES, LANES + 1))
    ]
    moves = [[2 * quad + odd + i for quad in quads for i in range(4)] for odd in (0, 4)]
    stages += [moves] * (LANES.bit_length() - 3)
    for level, (low, high) in enumerate(stages):
        rows, partner = list(rows), 1 << level
        for i in (i for i in range(LANES) if not i & partner):
            pair = rows[i], rows[i + partner]
            rows[i], rows[i + partner] = shuffle(pair, low), shuffle(pair, high)
    return [rows[quad + i] for quad in quads for i in (0, 2, 1, 3)]


def opaque(value: Value) -> Value:
    """The same value, hidden from the optimiser."""
    slot = cgutils.alloca_once_value(value.builder, value.llvm)
    escape = ir.InlineAsm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r,~{memory}", True)
    value.builder.call(escape, [slot])
    return value.emitted(value.builder.load(slot))


def first_lanes(count: Value) -> Value:
    """The mask of the lanes below the scalar `count`."""
    small = count.emitted(count.builder.trunc(minimum(count, LANES).llvm, INT32))
    return count.emitted(_vector(INT32)(list(range(LANES)))) < small.broadcast()


def sum_lanes(vector: Value) -> Value:
    """The scalar sum of a vector, added up in a fixed order."""
    for level in range(1, LANES.bit_length()):
        vector += shuffle([vector], [lane ^ (LANES >> level) for lane in range(LANES)])
    return vector.lane(0)


@dataclass(frozen=True, eq=False)
class Pointer:
    """A symbolic address. `pointer[i]` is the i-th vector, but `pointer + i` moves by elements."""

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

    def viewed_as(self, element: ir.Type) -> Pointer:
        address = self.builder.bitcast(self.llvm, element.as_pointer())
        return Pointer(self.builder, address, types.none, element)

    def scalar(self) -> Value:
        return Value(self.builder, self.builder.load(self.llvm))

    def set_scalar(self, value: Value) -> None:
        self.builder.store(value.llvm, self.llvm)

    def load(self, count: Value) -> Value:
        """Up to `count` elements, then zeros. Memory past them is not touched."""
        kind = _vector(self.element)
        name = f"llvm.masked.load.{_suffix(self.element)}.p0"
        arguments = self._as_vector(), INT32(1), first_lanes(count).llvm, kind(None)
        result = Variable(count.emitted(kind(None)))
        _masked_or_whole(
            count,
            lambda: result.set(count.emitted(_call(self.builder, name, kind, *arguments))),
            lambda: result.set(self[0]),
        )
        return result.get()

    def store(self, value: Value, count: Value) -> None:
        """Write up to `count` elements."""
        name = f"llvm.masked.store.{_suffix(self.element)}.p0"
        arguments = value.llvm, self._as_vector(), INT32(1), first_lanes(count).llvm
        _masked_or_whole(
            count,
            lambda: _call(self.builder, name, ir.VoidType(), *arguments),
            lambda: self.__setitem__(0, value),
        )

    def prefetch(self) -> None:
        """Start to fetch this address, which need not be valid, into the cache."""
        address = self.builder.bitcast(self.llvm, cgutils.voidptr_t)
        _call(self.builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(INT32, (0, 3, 1)))

    def _as_vector(self) -> ir.Value:
        return self.builder.bitcast(self.llvm, _vector(self.element).as_pointer())


def gather(places: Sequence[Pointer]) -> Value:
    """The vector of the elements at LANES addresses."""
    builder, vector = places[0].builder, _vector(places[0].element)(None)
    for lane, place in enumerate(places):
        vector = builder.insert_element(vector, place.scalar().llvm, INT32(lane))
    return Value(builder, vector)


def _masked_or_whole(count: Value, masked: Callable[[], Any], whole: Callable[[], Any]) -> None:
    if HAS_AVX512:  # masks are cheap, and LLVM drops those that it can see are full
        masked()
        return
    with count.builder.if_else((count < LANES).llvm) as (if_partial, if_whole):
        with if_partial:
            masked()
        with if_whole:
            whole()


class Variable:
    """A value that changes inside a loop or a branch."""

    def __init__(self, initial: Value):
        self._builder = initial.builder
        self._slot = cgutils.alloca_once_value(self._builder, initial.llvm)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def set(self, value: Value) -> None:
        self._builder.store(value.llvm, self._slot)


@contextlib.contextmanager
def loop(stop: Value, step: int = 1) -> Iterator[Value]:
    """A loop over range(0, stop, step) at run time, whose body is the `with` block."""
    with cgutils.for_range_slice(stop.builder, INT64(0), stop.llvm, INT64(step)) as (index, _):
        yield stop.emitted(index)


def traced(function: Callable[..., None]) -> Any:
    """Let jitted code call a function of `Value`s, `Pointer`s and tuples of them."""

    def typer(typing_context: Any, *arguments: types.Type) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            function(*_symbolic(context, builder, signature.args[0], values[0]))
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(arguments)), emit

    return intrinsic(typer)


@intrinsic
def words_at(typing_context: Any, address: types.Integer) -> Any:
    """An address as a pointer to int64, in jitted code."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], INT64.as_pointer())

    return types.CPointer(types.int64)(address), emit


@traced
def zero_bytes(address: Value, count: Value) -> None:
    cgutils.memset(count.builder, _bytes_at(address), count.llvm, 0)


@traced
def move_bytes(target: Value, source: Value, count: Value) -> None:
    cgutils.raw_memmove(count.builder, _bytes_at(target), _bytes_at(source), count.llvm, 1)


def _bytes_at(address: Value) -> ir.Value:
    return address.builder.inttoptr(address.llvm, cgutils.voidptr_t)


def _symbolic(context: Any, builder: ir.IRBuilder, kind: Any, llvm: ir.Value) -> Any:
    if hasattr(kind, "types"):  # a tuple
        members = zip(kind.types, cgutils.unpack_tuple(builder, llvm), strict=True)
        values = [_symbolic(context, builder, *member) for member in members]
        return kind.instance_class(*values) if hasattr(kind, "instance_class") else values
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
