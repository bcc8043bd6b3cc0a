"""Random geometries and inputs for the operator's tests."""

import torch
from hypothesis import strategies as st

from rankpool.ops import make_window, rank_pool
from rankpool.ops.geometry import dense


@st.composite
def geometries(draw, dilations=(1, 1, 2, 3), longest=(40, 12, 6)):
    """A window, and the spatial size of a map that it fits."""
    dims = draw(st.integers(1, 3))
    kernel = [draw(st.integers(1, 5 - dims + 1)) for _ in range(dims)]
    stride = [draw(st.integers(1, 4)) for _ in kernel]
    padding = [draw(st.integers(0, k // 2)) for k in kernel]
    dilation = [draw(st.sampled_from(dilations)) for _ in kernel]
    window = make_window(dims, kernel, stride, padding, dilation, draw(st.booleans()))
    least = [max(span - 2 * pad, 1) for span, pad in zip(window.span, padding, strict=True)]
    return window, [size + draw(st.integers(0, longest[dims - 1])) for size in least]


def tied(*shape, channels_last=False, dtype=torch.float32):
    """Few distinct values of both signs, which every dtype holds exactly."""
    return dense(torch.randn(shape).mul(3).round().div(2).to(dtype), channels_last)


def output_and_gradients(x, weights, window, backend):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    out = rank_pool(x, weights, window, backend)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    return out, *torch.autograd.grad(out, (x, weights), upstream)
