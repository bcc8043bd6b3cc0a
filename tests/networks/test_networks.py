import pytest
import torch
from torch import nn

from rankpool import list_pools
from rankpool.networks import Blueprint, PoolFactory, create_network
from rankpool.networks.registry import use_channels_last
from rankpool.pooling import named_pools

NARROW = {
    "convnet": {"widths": (4, 4), "hidden": (4,)},
    "lenet": {},
    "conv4": {"width": 4},
    "resnet18": {"width": 2},
    "resnet9": {"width": 2},
}


def build(network, *pools, size=(32, 32), outputs=10, **options):
    return create_network(network, Blueprint(3, size, outputs, PoolFactory(*pools)), **options)


def count(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize("pool", list_pools())
def test_every_network_takes_every_pooling(pool):
    for name, options in NARROW.items():
        network = build(name, pool, size=(28, 33), **options)
        logits = network(torch.randn(2, 3, 28, 33).contiguous(memory_format=torch.channels_last))
        logits.sum().backward()
        assert logits.shape == (2, 10)
        assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_sizes_are_the_published_ones():
    assert count(build("resnet18", "strided")) == 11_173_962
    assert count(build("lenet", "max")) == 62_006
    assert count(build("resnet9", "max")) == 6_573_130
    encoder = build("conv4", "max", size=(28, 28), outputs=None)
    assert encoder(torch.randn(2, 3, 28, 28)).shape == (2, 64)


@pytest.mark.parametrize(
    ("pool", "global_pool", "strided", "extra"),
    [
        ("strided", None, 6, 0),
        ("max", None, 0, 0),
        ("awp", None, 0, 6 * 4 + 16),
        ("awp", "global_avg", 0, 6 * 4),
        ("strided", "global_awp", 6, 16),
        ("global_awp", None, 6, 16),
    ],
)
def test_resnet_chooses_downsampling_and_global_pool_apart(pool, global_pool, strided, extra):
    network = build("resnet18", pool, {}, global_pool, width=2)
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    assert sum(conv.stride == (2, 2) for conv in convolutions) == strided
    assert count(network) - count(build("resnet18", "strided", width=2)) == extra


def test_resnet_arms_start_from_the_same_convolutions():
    states = []
    for pool in ("strided", "awp"):
        torch.manual_seed(0)
        states.append(build("resnet18", pool, width=2).state_dict())
    torch.testing.assert_close({name: states[1][name] for name in states[0]}, dict(states[0]))


@pytest.mark.parametrize(("sharing", "extra"), [("layer", 8), ("network", 4), ("channel", 88)])
def test_weights_are_per_layer_network_or_channel(sharing, extra):
    network = build("lenet", "awp", {"sharing": sharing})
    assert count(network) == 62_006 + extra
    first, second = (pool.logits for pool in named_pools(network).values())
    assert (first is second) == (sharing == "network")


@pytest.mark.parametrize(("width", "channels_last"), [(2, False), (8, True)])
def test_narrow_strided_shortcuts_keep_out_of_channels_last(width, channels_last):
    """oneDNN's backward pass for them writes out of bounds on some CPUs."""
    use_channels_last(network := build("resnet18", "strided", width=width), None)
    network.stage2.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    seen = []
    network(torch.randn(2, 3, 32, 32).to(memory_format=torch.channels_last)).sum().backward()
    assert seen[0].is_contiguous() != channels_last
