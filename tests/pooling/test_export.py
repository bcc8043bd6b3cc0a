"""The layers under torch's compiler and exporters. The operator itself is tested in tests/ops."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rankpool import create_pool, list_pools, swap_pooling


def swapped_model():
    model = nn.Sequential(
        nn.Conv2d(3, 3, 3, 2), nn.AvgPool2d(3, 1, 1), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
    )
    swap_pooling(model, strided_convs=True)
    return model


@pytest.mark.parametrize("name", list_pools())
def test_every_method_exports_with_any_batch_size(name):
    pool = create_pool(name, 3).eval()
    example, x = torch.randn(2, 3, 10, 7), torch.randn(5, 3, 10, 7)
    program = torch.export.export(pool, (example,), dynamic_shapes=({0: torch.export.Dim("n")},))
    assert_close(program.module()(x), pool(x))


@pytest.mark.parametrize("ratio", [0.1, 0.5, 0.71, 1])
def test_exported_fractional_pooling_has_the_same_windows(ratio):
    pool, x = create_pool("fractional", ratio=ratio).eval(), torch.randn(1, 1, 19, 28)
    assert torch.equal(torch.export.export(pool, (x,)).module()(x), pool(x))


@pytest.mark.parametrize("build", [swapped_model, lambda: create_pool("adapool", beta=0.5)])
def test_compiles_as_one_graph(build):
    model, x = build(), torch.randn(2, 3, 11, 10, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    actual, expected = compiled(x), model(x)
    assert_close(actual, expected)
    inputs = (x, *model.parameters())
    assert_close(*(torch.autograd.grad(y.sum(), inputs) for y in (actual, expected)))
