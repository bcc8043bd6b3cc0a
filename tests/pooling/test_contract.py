"""What every registered method promises."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from rankpool.errors import InputError
from rankpool.pooling import (
    create_pool,
    is_global,
    learned_values,
    list_pools,
    parameter_groups,
    swap_pooling,
)

CHANNELS = 3
VARIANTS = [
    ("adapool", {"beta": 0.3}),
    ("awp", {"sharing": "channel"}),
    ("dpp", {"full": True, "symmetric": False}),
    ("entropy", {"hard": True}),
    ("exp", {"sharing": "channel"}),
    ("lip", {"bottleneck": 2}),
    ("lp", {"sharing": "channel", "p": 3}),
    ("mixed", {"sharing": "channel"}),
    ("owa", {"constrained": True, "sharing": "channel"}),
    ("s3pool", {"grid": 4}),
]
METHODS = [(name, {}) for name in list_pools()] + VARIANTS
RANDOM = {"fractional", "hybrid", "random_mixed", "s3pool", "stochastic"}
NO_DILATION = {"avg", "blur", "fractional", "s3pool"}
STEM = {"kernel_size": 3, "stride": 2, "padding": 1}

pytestmark = pytest.mark.parametrize(
    ("name", "options"), METHODS, ids=["-".join([name, *options]) for name, options in METHODS]
)


def build(name, options, **window):
    """A layer whose parameters are off their start, which is often a special case."""
    torch.manual_seed(0)
    pool = create_pool(name, CHANNELS, **window, **options)
    with torch.no_grad():
        for parameter in pool.parameters():
            parameter.mul_(0.8).add_(0.02 + 0.1 * torch.rand_like(parameter))
    return pool


def gradients(pool, x):
    x = x.clone().requires_grad_()
    y = pool(x)
    return y, *torch.autograd.grad(y, (x, *pool.parameters()), torch.ones_like(y))


@pytest.mark.parametrize(
    "window",
    [{"kernel_size": 2}, {"kernel_size": 2, "ceil_mode": True}, STEM],
    ids=["2x2", "ceil", "stem"],
)
def test_output_has_max_poolings_shape(name, options, window):
    pool = build(name, options, **window)
    sizes = [(8, 8), (7, 9), (2, 3)] + [(1, 1)] * (len(window) > 1)
    for size in sizes:
        x = torch.randn(2, CHANNELS, *size)
        expected = (2, CHANNELS, 1, 1) if is_global(name) else F.max_pool2d(x, **window).shape
        for training in (True, False):
            y = pool.train(training)(x)
            assert y.shape == expected
            assert y.isfinite().all()


def test_dilation_works_or_is_refused_by_name(name, options):
    window = {"kernel_size": (2, 3), "stride": (2, 1), "dilation": 2}
    if name in NO_DILATION:
        with pytest.raises(InputError, match=f"'{name}' cannot do dilation"):
            build(name, options, **window)
    elif not is_global(name):
        x = torch.randn(2, CHANNELS, 8, 9)
        assert build(name, options, **window)(x).shape == F.max_pool2d(x, **window).shape


def test_layouts_and_batching_do_not_change_the_result(name, options):
    pool = build(name, options).eval()
    x = torch.randn(2, CHANNELS, 7, 8).relu()
    expected = gradients(pool, x)
    actual = gradients(pool, x.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert actual[0].is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(pool(x[1]), expected[0][1])
    assert pool(x[:0]).shape == (0, *expected[0].shape[1:])


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_values_and_gradients_are_finite(name, options, autocast):
    pool = build(name, options)
    noise = torch.randn(2, CHANNELS, 6, 6)
    inputs = {
        "zeros": 0 * noise,
        "negative": -noise.abs(),
        "ties": noise.round().relu(),
        "cancelling": noise.sign(),
        "tiny": 1e-25 * noise,
        "large": 1e4 * noise,
        "huge": 1e12 * noise.relu(),
    }
    for label, x in inputs.items():
        for training in (True, False):
            with torch.autocast("cpu", enabled=autocast):
                results = gradients(pool.train(training), x.bfloat16() if autocast else x)
            assert results[0].dtype == (torch.bfloat16 if autocast else torch.float32)
            assert all(result.isfinite().all() for result in results), label


def test_float16_autocast_adds_no_overflow(name, options):
    # A dense convolution runs in float16, like any other, so it is held to that range.
    scale = 100 if name in ("lip", "strided") else 1e6
    with torch.autocast("cpu", torch.float16):
        results = gradients(build(name, options), scale * torch.randn(2, CHANNELS, 6, 6))
    assert all(result.isfinite().all() for result in results)


def test_the_next_layer_may_work_in_place(name, options):
    pool, x = build(name, options).eval(), torch.randn(2, CHANNELS, 6, 6)
    actual, expected = (nn.Sequential(pool, nn.ReLU(inplace)) for inplace in (True, False))
    torch.testing.assert_close(gradients(actual, x), gradients(expected, x))


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_gradients_are_exact(name, options, training):
    pool = build(name, options, **STEM).double().train(training)
    x = torch.randn(1, CHANNELS, 5, 4, dtype=torch.float64, requires_grad=True)
    parameters = dict(pool.named_parameters())

    def apply(x, *values):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            return functional_call(pool, dict(zip(parameters, values, strict=True)), x)

    assert torch.autograd.gradcheck(apply, (x, *parameters.values()), fast_mode=True)
    assert torch.autograd.gradgradcheck(apply, (x, *parameters.values()), fast_mode=True)


def test_only_training_is_random_and_it_follows_the_seed(name, options):
    pool = build(name, options)
    x = torch.randn(2, CHANNELS, 10, 10)

    def outputs(seed):
        torch.manual_seed(seed)
        return torch.stack([pool(x) for _ in range(3)])

    assert torch.equal(outputs(0), outputs(0))
    assert torch.equal(outputs(0), outputs(1)) == (name not in RANDOM)
    pool.eval()
    assert torch.equal(outputs(0), outputs(1))


def test_state_survives_saving_and_copying(name, options):
    pool = build(name, options)
    x = torch.randn(2, CHANNELS, 6, 6)
    for _ in range(3):
        pool(x)
    file = io.BytesIO()
    torch.save(pool.state_dict(), file)
    file.seek(0)
    loaded = create_pool(name, CHANNELS, **options)
    loaded.load_state_dict(torch.load(file, weights_only=True))
    for twin in (loaded, copy.deepcopy(pool), pickle.loads(pickle.dumps(pool))):
        assert torch.equal(twin.eval()(x), pool.eval()(x))


def test_trains_after_a_swap_in_its_own_group(name, options):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, CHANNELS, 3), nn.Tanh(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    swapped = [model.get_submodule(path) for path in swap_pooling(model, name, **options)]
    own = {parameter for pool in swapped for parameter in pool.parameters()}
    network, group = parameter_groups(model, pool_lr=0.02)
    assert set(group["params"]) == (set() if name == "strided" else own)
    assert set(network["params"] + group["params"]) == set(model.parameters())

    optimizer = torch.optim.Adam([network, group], lr=0.01)
    x, labels = torch.randn(8, 1, 10, 10), torch.arange(8) % CHANNELS
    before = F.cross_entropy(model.eval()(x), labels)
    for _ in range(15):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(x), labels).backward()
        optimizer.step()
    assert F.cross_entropy(model.eval()(x), labels) < before
    assert all(parameter.grad.abs().sum() > 0 for parameter in own)
    shown = learned_values(swapped[0])
    assert bool(shown) == (bool(own) and name not in ("lip", "strided"))
    assert not any(value.requires_grad for value in shown.values())


def test_reads_no_values_on_the_host(name, options):
    """A meta tensor has no values, so this fails wherever a CUDA graph's capture would."""
    pool = build(name, options, **STEM).to("meta")
    y, *_ = gradients(pool, torch.empty(2, CHANNELS, 7, 7, device="meta"))
    assert y.is_meta


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu_and_can_be_captured(name, options):
    pool = build(name, options, **STEM).eval()
    x = torch.randn(2, CHANNELS, 9, 8).relu()
    expected = gradients(pool, x)
    pool, x = pool.cuda(), x.cuda()
    torch.testing.assert_close(
        gradients(pool, x), expected, check_device=False, rtol=1e-2, atol=1e-2
    )  # convolutions use TF32
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        gradients(pool.train(), x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        y, *_ = gradients(pool, x)
    graph.replay()
    assert y.isfinite().all()
