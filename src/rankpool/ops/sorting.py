"""Batcher's merge-exchange sorting network, which takes any number of values."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
Pass = tuple[int, int, int]


def merge_passes(count: int) -> list[Pass]:
    """The network for up to `count` values, as passes (bit, match, distance).

    A pass orders the pairs (i, i + distance) for which i & bit == match.
    """
    powers = [1 << level for level in reversed(range((count - 1).bit_length()))]
    passes = []
    for bit in powers:
        passes.append((bit, 0, bit))
        passes.extend((bit, bit, larger - bit) for larger in powers if larger > bit)
    return passes


def sort(values: Sequence[T], order: Callable[[T, T], tuple[T, T]]) -> list[T]:
    """Sort with a function that puts two values in order. Ties may change places."""
    return _apply(list(values), merge_passes(len(values)), order)


def merge(a: Sequence[T], b: Sequence[T], order: Callable[[T, T], tuple[T, T]]) -> list[T]:
    """Merge two sorted runs of one length: the network's last passes merge evens with odds."""
    values = [value for pair in zip(a, b, strict=True) for value in pair]
    return _apply(values, [step for step in merge_passes(len(values)) if step[0] == 1], order)


def _apply(values: list[T], passes: list[Pass], order: Callable[[T, T], tuple[T, T]]) -> list[T]:
    for bit, match, distance in passes:
        for i in range(len(values) - distance):
            if i & bit == match:
                values[i], values[i + distance] = order(values[i], values[i + distance])
    return values
