import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings

from rankpool.ops import make_window, median_weights, rank_pool
from rankpool.ops.geometry import unfold
from rankpool.ops.stretch import stretch
from tests.ops.strategies import geometries, tied

MAX_POOLS = F.max_pool1d, F.max_pool2d, F.max_pool3d
AVERAGE_POOLS = F.avg_pool1d, F.avg_pool2d, F.avg_pool3d
WEIGHTS = torch.tensor([0.4, 0.3, 0.2, 0.1])


def test_a_window_worked_by_hand():
    x = torch.tensor([[[1.0, 3.0], [2.0, 1.0]]], requires_grad=True)
    weights = WEIGHTS.clone().requires_grad_()
    out = rank_pool(x, weights, make_window(2, 2), "reference")
    out.backward()
    assert out.item() == pytest.approx(2.1)
    assert weights.grad.tolist() == [3, 2, 1, 1]
    assert x.grad.flatten().tolist() == pytest.approx([0.2, 0.4, 0.3, 0.1])


def test_stretched_weights_worked_by_hand():
    expected = [[0] * 4, [1, 0, 0, 0], [0.7, 0.3, 0, 0], [0.5, 1 / 3, 1 / 6, 0], WEIGHTS.tolist()]
    torch.testing.assert_close(stretch(WEIGHTS, torch.arange(5), 4), torch.tensor(expected))
    torch.testing.assert_close(
        stretch(WEIGHTS, torch.tensor(8), 8), WEIGHTS.repeat_interleave(2) / 2
    )


@settings(max_examples=150)
@given(geometries())
def test_top_weight_is_max_pooling(geometry):
    window, size = geometry
    assume(0 not in window.cell_counts(size))
    x = tied(2, 2, *size).requires_grad_()
    actual = rank_pool(x, torch.eye(window.cells)[0], window, "reference")
    expected = MAX_POOLS[window.dims - 1](x, *window)
    assert torch.equal(actual, expected)
    upstream = tied(*expected.shape)
    assert torch.equal(*(torch.autograd.grad(y, x, upstream)[0] for y in (actual, expected)))


@settings(max_examples=100)
@given(geometries(dilations=[1]))
def test_equal_weights_are_average_pooling(geometry):
    window, size = geometry
    x = torch.randn(2, 2, *map(max, size, window.kernel_size))
    actual = rank_pool(x, torch.full([window.cells], 1 / window.cells), window, "reference")
    expected = AVERAGE_POOLS[window.dims - 1](x, *window[:3], window.ceil_mode, False)
    torch.testing.assert_close(actual, expected)


@settings(max_examples=60)
@given(geometries())
def test_median_is_exact_on_every_window(geometry):
    window, size = geometry
    x = tied(1, 2, *size)
    expected = unfold(x, window, fill=math.nan).nanquantile(0.5, -1).nan_to_num(0)
    assert torch.equal(rank_pool(x, median_weights(window.cells), window, "reference"), expected)


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_values_that_are_not_finite(backend):
    inf, nan = math.inf, math.nan
    x = torch.tensor([[inf, 2, 1, -inf, 1, nan, 3, 4, inf, inf, 0, 0]], requires_grad=True)
    out = rank_pool(x, torch.tensor([0, 0.5, 0.5, 0]), make_window(1, 4), backend)
    torch.testing.assert_close(out, torch.tensor([[1.5, nan, inf]]), equal_nan=True)


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("edge", [{"padding": 1}, {"ceil_mode": True}])
def test_padding_never_takes_the_gradient_of_minus_infinity(backend, edge):
    x = torch.full((1, 3, 3), -math.inf, requires_grad=True)
    rank_pool(x, torch.full([4], 0.25), make_window(2, 2, **edge), backend).sum().backward()
    assert x.grad.sum().item() == 4
    assert x.grad.min().item() == 0.25
