import itertools

import pytest

from rankpool.ops import sorting


def in_order(a, b):
    return max(a, b), min(a, b)


@pytest.mark.parametrize("count", range(1, 12))
def test_sorts_all_zeros_and_ones_and_so_everything(count):
    for values in itertools.product((0, 1), repeat=count):
        assert sorting.sort(values, in_order) == sorted(values, reverse=True)


@pytest.mark.parametrize("length", [4, 8])
def test_merges_sorted_runs(length):
    runs = [[1] * ones + [0] * (length - ones) for ones in range(length + 1)]
    for a, b in itertools.product(runs, runs):
        assert sorting.merge(a, b, in_order) == sorted(a + b, reverse=True)
