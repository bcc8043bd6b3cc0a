"""Tracing and quantization beyond the contract: wrappers, subclasses and exact values."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rankpool import AWPool2d, create_pool, swap_pooling
from tests.pooling.test_export import swapped_model

pytestmark = pytest.mark.filterwarnings("ignore:.*quantize_per_tensor")


class Doubled(AWPool2d):
    def forward(self, x):
        return 2 * super().forward(x)


def test_fx_takes_wrappers_and_subclasses_and_still_traces_the_rest():
    model, x = nn.Sequential(Doubled(2), swapped_model()), torch.randn(2, 3, 22, 20)
    traced = torch.fx.symbolic_trace(model)
    assert_close(traced(x), model(x))
    called = [node.target for node in traced.graph.nodes if node.op == "call_module"]
    assert called == ["0", "1.0.pool", "1.1", "1.2", "1.3"]


def test_quantized_max_pooling_is_torchs_bit_for_bit():
    x = torch.quantize_per_tensor(torch.randn(2, 3, 9, 9), 0.03, 120, torch.quint8)
    expected = (model := nn.Sequential(nn.MaxPool2d(3, 2, 1)))(x)
    swap_pooling(model, init="exact_max")
    assert torch.equal(model(x), expected)


def test_output_beyond_the_inputs_scale_is_not_clipped():
    x = torch.quantize_per_tensor(torch.rand(2, 3, 8, 8), 1 / 255, 0, torch.quint8)
    pool = create_pool("owa").requires_grad_(False)
    pool.raw_weights.fill_(-1)
    assert_close(pool(x).dequantize(), pool(x.dequantize()), rtol=0, atol=0.04)
