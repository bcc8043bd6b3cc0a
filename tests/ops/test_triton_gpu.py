"""What only a real GPU can show: graphs, streams, devices, autocast, and large inputs."""

import pytest
import torch
import torch.nn.functional as F

from rankpool.ops import make_window, rank_pool
from tests.ops.strategies import output_and_gradients, tied

pytestmark = pytest.mark.gpu

each_kernel = pytest.mark.parametrize(
    "window",
    [make_window(2, *args) for args in [(2,), (3, 2, 1), (3, 1, 1), (5, 2, 2), (28,)]],
    ids=["2x2", "stem", "3x3", "5x5", "global"],
)
each_format = pytest.mark.parametrize("channels_last", [False, True], ids=["planes", "last"])


def inputs(window, batch=4, device="cuda", **options):
    x = tied(batch, 64, 28, 28, **options).to(device)
    return x, torch.randn(window.cells).softmax(0).to(device)


def assert_matches_definition(x, weights, window):
    *actual, grad_weights = output_and_gradients(x, weights, window, "triton")
    *expected, expected_weights = output_and_gradients(x, weights, window, "reference")
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    scale = expected_weights.abs().max().item()
    torch.testing.assert_close(grad_weights, expected_weights, rtol=0, atol=1e-4 * scale)


@each_kernel
@each_format
def test_large_inputs_match_the_definition_and_repeat_bit_for_bit(window, channels_last):
    x, weights = inputs(window, batch=128, channels_last=channels_last)
    assert_matches_definition(x, weights, window)
    first, second = (output_and_gradients(x, weights, window, "triton") for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@each_kernel
def test_a_captured_graph_replays_on_new_data(window):
    x, weights = (tensor.requires_grad_() for tensor in inputs(window))

    def step():
        out = rank_pool(x, weights, window, "triton")
        return out.detach(), *torch.autograd.grad(out.square().sum(), (x, weights))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    for old, new in zip((x, weights), inputs(window), strict=True):
        old.detach().copy_(new)
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@each_kernel
def test_a_warm_call_never_waits_for_the_device(window):
    x, weights = (tensor.requires_grad_() for tensor in inputs(window))
    rank_pool(x, weights, window).sum().backward()
    once = x.grad.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        rank_pool(x, weights, window).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(x.grad, 2 * once)


@each_kernel
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_tensors_on_a_device_that_is_not_the_current_one(window):
    with torch.cuda.device(0):
        assert_matches_definition(*inputs(window, device="cuda:1"), window)
        assert torch.cuda.current_device() == 0


@each_kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(window, dtype):
    x, weights = inputs(window, dtype=dtype)
    with torch.autocast("cuda", dtype):
        inside = output_and_gradients(x, weights, window, "triton")
    assert [result.dtype for result in inside] == [dtype, dtype, torch.float32]
    outside = output_and_gradients(x, weights, window, "triton")
    torch.testing.assert_close(inside, outside, rtol=0, atol=0)


@pytest.mark.parametrize("args", [(2,), (3, 2, 1)], ids=["2x2", "stem"])
def test_peak_memory_is_no_more_than_max_pooling_needs(args):
    window = make_window(2, *args)
    x, weights = (tensor.requires_grad_() for tensor in inputs(window, batch=128))

    def peak(pool):
        torch.cuda.reset_peak_memory_stats()
        out = pool()
        torch.autograd.grad(out, x, torch.ones_like(out))
        return torch.cuda.max_memory_allocated()

    assert peak(lambda: rank_pool(x, weights, window)) <= peak(lambda: F.max_pool2d(x, *args))


@each_format
@pytest.mark.parametrize("args", [(2,), (3, 2, 1), (32,)], ids=["2x2", "stem", "global"])
def test_more_than_2_to_the_31_elements(args, channels_last):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 14 * 2**30:
        pytest.skip("needs 14 GiB of free GPU memory")
    window = make_window(2, *args)
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    shape = (2**15 + 2, 64, 32, 32)
    x = torch.empty(shape, dtype=torch.float16, device="cuda", memory_format=memory_format)
    weights = torch.randn(window.cells, device="cuda").softmax(0)

    def last_images(batch, backend):
        batch, ranks = batch.detach().requires_grad_(), weights.detach().requires_grad_()
        out = rank_pool(batch, ranks, window, backend)
        upstream = torch.zeros_like(out)
        upstream[-2:] = 1
        grad_x, grad_weights = torch.autograd.grad(out, (batch, ranks), upstream)
        return out[-2:], grad_x[-2:], grad_weights

    actual, expected = last_images(x.normal_(), "triton"), last_images(x[-2:], "reference")
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)
