import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from rankpool import ImportancePool2d, importance_pool2d
from rankpool.errors import InputError

WINDOW = torch.tensor([[[[1.0, 3.0], [2.0, 1.0]]]])


@settings(max_examples=40)
@given(
    kernel=st.tuples(st.integers(1, 3), st.integers(1, 4)),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    padded=st.booleans(),
    ceil_mode=st.booleans(),
    size=st.tuples(st.integers(4, 9), st.integers(4, 9)),
)
def test_matches_a_ratio_of_average_pools(kernel, stride, padded, ceil_mode, size):
    torch.manual_seed(0)
    padding = tuple(padded * (side // 2) for side in kernel)
    x, logits = (torch.randn(2, 2, *size, dtype=torch.float64, requires_grad=True) for _ in "xl")
    actual = importance_pool2d(x, logits, kernel, stride, padding, ceil_mode=ceil_mode)
    top, bottom = (
        F.avg_pool2d(maps, kernel, stride, padding, ceil_mode)
        for maps in (x * logits.exp(), logits.exp())
    )
    assert_close(actual, top / bottom)
    upstream = torch.randn_like(actual)
    assert_close(*(torch.autograd.grad(y, (x, logits), upstream) for y in (actual, top / bottom)))


def test_dilated_windows_are_max_poolings():
    x = torch.randn(1, 2, 9, 8, dtype=torch.float64)
    assert_close(importance_pool2d(x, 1e9 * x, 3, 2, 1, 2), F.max_pool2d(x, 3, 2, 1, 2))


@pytest.mark.parametrize(
    ("logits", "expected"),
    [
        ([-math.inf] * 4, 1.75),
        ([0, math.inf, math.inf, 0], 2.5),
        ([1e30, 1e30, -1e30, 0], 2),
        ([-1e4, -1e4, -2e4, -math.inf], 2),
    ],
)
def test_extreme_importance(logits, expected):
    x = WINDOW.clone().requires_grad_()
    logits = torch.tensor(logits).view(2, 2).requires_grad_()
    y = importance_pool2d(x, logits, 2)
    assert y.item() == pytest.approx(expected)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(y, (x, logits)))


def test_the_result_may_be_changed_in_place():
    x = WINDOW.clone().requires_grad_()
    importance_pool2d(x, 0 * x, 2).mul_(4).backward()
    assert x.grad.flatten().tolist() == [1] * 4


def test_each_window_is_scaled_by_itself():
    x = torch.cat([WINDOW - 1000, WINDOW + 1000], dim=-1)
    y = importance_pool2d(x, x, 2).flatten()
    assert_close(y, torch.tensor([-1000, 1000]) + 2.445107)


def test_a_subclass_needs_only_its_function():
    class Squares(ImportancePool2d):
        def importance(self, x):
            return x**2

    assert Squares(2)(WINDOW).item() == pytest.approx(37 / 15)
    zeros = torch.zeros(1, 1, 2, 2, requires_grad=True)
    Squares(2)(zeros).backward()
    assert zeros.grad.flatten().tolist() == [0.25] * 4


def test_backward_keeps_no_unfolded_copy():
    x = torch.randn(1, 1, 32, 32, requires_grad=True)
    saved = {}

    def record(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        importance_pool2d(x, x, 5, 1)
    assert sum(saved.values()) < 5 * x.nbytes  # unfolded, it would be 19 times


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients():
    x = torch.randn(3, 2, 4, 4, requires_grad=True)

    def loss(maps):
        return importance_pool2d(maps, maps, 2).sum()

    assert_close(torch.func.vmap(torch.func.grad(loss))(x), torch.autograd.grad(loss(x), x)[0])


def test_importance_of_another_shape_is_refused():
    with pytest.raises(InputError, match="does not broadcast"):
        importance_pool2d(WINDOW, torch.zeros(3, 3), 2)
