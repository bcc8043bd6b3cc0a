"""How numbers are held: in tensors as one of four float types, and in a sort as integer keys.

A key is an integer that orders as its float does. Both zeros share a key, and every NaN has the
largest one, so sorting keys needs no special cases.
"""

import math

import torch
from numba.core import types

from rankpool.ops.numba.simd import (
    CPU_FEATURES,
    FLOAT16,
    FLOAT32,
    INT16,
    INT32,
    Pointer,
    Value,
    minimum,
    where,
)

# Numba has no 16-bit floats on the CPU, so two integer types stand for their bits.
STORAGE: dict[torch.dtype, types.Type] = {
    torch.float64: types.float64,
    torch.float32: types.float32,
    torch.bfloat16: types.int16,
    torch.float16: types.uint16,
}
# Elsewhere LLVM may convert by calling a runtime library, which Numba lacks.
_CONVERTS_FLOAT16 = "+f16c" in CPU_FEATURES
_EXPONENT_GAP = (127 - 15) << 23  # between the biases of float32 and float16


def sum_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def read(pointer: Pointer, count: Value) -> Value:
    """Up to `count` elements of a tensor, half types widened to float32."""
    stored = pointer.load(count)
    if stored.is_float:
        return stored
    is_bfloat16 = pointer.dtype == STORAGE[torch.bfloat16]
    if _CONVERTS_FLOAT16 and not is_bfloat16:
        return stored.convert("bitcast", FLOAT16).convert("fpext", FLOAT32)
    bits = stored.convert("zext", INT32)
    return (bits << 16 if is_bfloat16 else _widen_float16(bits)).as_float()


def write(pointer: Pointer, value: Value, count: Value) -> None:
    """Store up to `count` elements in a tensor, rounding half types to nearest even."""
    if _CONVERTS_FLOAT16 and pointer.dtype == STORAGE[torch.float16]:
        value = value.convert("fptrunc", FLOAT16).convert("bitcast", INT16)
    elif pointer.element == INT16:
        is_bfloat16 = pointer.dtype == STORAGE[torch.bfloat16]
        narrow = _round_to_bfloat16 if is_bfloat16 else _round_to_float16
        value = narrow(value.as_bits()).convert("trunc", INT16)
    pointer.store(value, count)


def to_key(value: Value) -> Value:
    bits = value.as_bits()
    magnitude = bits & largest(bits)
    signed = where(bits < 0, -magnitude, magnitude)
    return where(magnitude > value.like(math.inf).as_bits(), largest(bits), signed)


def lowest_key(like: Value) -> Value:
    """A key below that of -inf."""
    return like.like(-largest(like) - 1)


def from_key(key: Value, weight: Value) -> Value:
    """The float of a key, except that an infinity under a weight of zero is dropped."""
    magnitude = where(key < 0, -key, key)
    value = (magnitude | key & (-largest(key) - 1)).as_float()
    return where(weight.equals(0) & magnitude.equals(value.like(math.inf).as_bits()), 0, value)


def largest(bits: Value) -> int:
    return (1 << bits.element.width - 1) - 1


def _round_to_bfloat16(bits: Value) -> Value:
    return where(bits & 0x7FFFFFFF > 0x7F800000, 0x7FC0, _shift_to_nearest_even(bits, 16))


def _widen_float16(bits: Value) -> Value:
    magnitude = bits & 0x7FFF
    wide = (magnitude << 13) + _EXPONENT_GAP
    wide = where(magnitude > 0x7BFF, wide + _EXPONENT_GAP, wide)  # inf and NaN
    subnormal = (magnitude.convert("sitofp", FLOAT32) * 2.0**-24).as_bits()
    return where(magnitude < 0x400, subnormal, wide) | (bits & 0x8000) << 16


def _round_to_float16(bits: Value) -> Value:
    magnitude = bits & 0x7FFFFFFF
    half = minimum(_shift_to_nearest_even(magnitude - _EXPONENT_GAP, 13), 0x7C00)
    # Adding 0.5 leaves a subnormal's rounded digits in the lowest bits.
    subnormal = (magnitude.as_float() + 0.5).as_bits() - 0x3F000000
    half = where(magnitude < _EXPONENT_GAP + (1 << 23), subnormal, half)
    return where(magnitude > 0x7F800000, 0x7E00, half) | bits >> 16 & 0x8000


def _shift_to_nearest_even(bits: Value, places: int) -> Value:
    return (bits + (bits >> places & 1) + ((1 << places - 1) - 1)) >> places
