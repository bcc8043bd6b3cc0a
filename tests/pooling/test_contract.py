"""What every registered method promises."""

import pytest
import torch

from rankpool.pooling import create_pool, learned_values, list_pools, parameter_groups
from rankpool.testing import STEM, Subject, check_pool, gradients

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

pytestmark = pytest.mark.parametrize(
    ("name", "options"), METHODS, ids=["-".join([name, *options]) for name, options in METHODS]
)


def test_keeps_every_rule_and_refuses_only_dilation(name, options):
    refusals = check_pool(name, channels=CHANNELS, strict=True, **options)
    assert len(refusals) == (name in NO_DILATION)
    assert all(f"'{name}' cannot do dilation" in refusal for refusal in refusals)


def test_only_the_random_methods_draw(name, options):
    pool, x = create_pool(name, CHANNELS, **options), torch.randn(2, CHANNELS, 10, 10)

    def outputs(seed):
        torch.manual_seed(seed)
        return torch.stack([pool(x) for _ in range(3)])

    assert torch.equal(outputs(0), outputs(1)) == (name not in RANDOM)


def test_has_its_own_group_and_shows_what_it_learns(name, options):
    pool = create_pool(name, CHANNELS, **options)
    own = set(pool.parameters())
    network, group = (set(group["params"]) for group in parameter_groups(pool))
    assert (network, group) == ((own, set()) if name == "strided" else (set(), own))
    shown = learned_values(pool)
    assert bool(shown) == (bool(own) and name not in ("lip", "strided"))
    assert not any(value.requires_grad or value.shape == (1,) for value in shown.values())


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu_and_can_be_captured(name, options):
    pool = Subject(name, CHANNELS, options).build(STEM).eval()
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
