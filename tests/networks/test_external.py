import sys
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from rankpool.errors import InputError
from rankpool.networks import Blueprint, PoolFactory, create_network
from rankpool.pooling import AWPool

OWN_CODE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, num_classes, in_channels, width=4):
        super().__init__(
            nn.Conv2d(in_channels, width, 3), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1),
            nn.Flatten(), nn.Linear(width, num_classes),
        )

def fixed():
    return nn.Sequential(nn.Conv2d(3, 5, 3, stride=2), nn.AdaptiveAvgPool2d(1))
"""


@pytest.fixture(autouse=True)
def own_module(tmp_path, monkeypatch):
    (tmp_path / "own_nets.py").write_text(OWN_CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_nets", None)


def build(name, *pools, channels=3, outputs=5, side=32, restoring=False, **options):
    if name.startswith("timm/"):
        pytest.importorskip("timm")
    torch.manual_seed(0)
    factory = PoolFactory(*pools or ["awp"])
    blueprint = Blueprint(channels, (side, side), outputs, factory, restoring)
    return create_network(name, blueprint, **options)


def swapped(network):
    return {name: m.pool_name for name, m in network.named_modules() if "pool_name" in vars(m)}


@pytest.mark.parametrize(("channels", "outputs"), [(3, 5), (1, None)])
@pytest.mark.parametrize(
    ("name", "features"),
    [
        ("timm/resnet10t.c3_in1k", 512),
        ("torchvision/squeezenet1_1", 512),
        ("torchvision/googlenet", 1024),
        ("own_nets.Net", 4),
    ],
)
def test_an_outside_model_classifies_or_embeds_and_trains_its_pools(
    name, features, channels, outputs
):
    network = build(name, channels=channels, outputs=outputs)
    output = network(torch.randn(2, channels, 32, 32))
    assert output.shape == (2, outputs or features)
    output.square().sum().backward()
    assert any(isinstance(module, AWPool) for module in network.modules())
    assert all(parameter.grad is not None for parameter in network.parameters())  # as DDP needs


@pytest.mark.parametrize(
    ("pools", "expected"),
    [
        (["original"], {}),
        (["awp"], {"1": "awp", "2": "global_awp"}),
        (["lip"], {"1": "lip"}),
        (["global_max"], {"2": "global_max"}),
        (["awp", {}, "global_avg"], {"1": "awp", "2": "global_avg"}),
        (["original", {}, "global_awp"], {"2": "global_awp"}),
    ],
)
def test_the_choice_of_pooling_changes_the_pools_alone(pools, expected):
    network, original = build("own_nets.Net", *pools), build("own_nets.Net", "original")
    assert swapped(network) == expected
    for name, value in original.state_dict().items():
        assert torch.equal(network.state_dict()[name], value)


def test_while_pretraining_a_swapped_model_is_the_original():
    name, images = "torchvision/resnet18", torch.randn(2, 3, 64, 64)
    network = build(name, side=64).eval()
    assert network.avgpool.logits.shape == (4,)
    network.maxpool.pretraining = network.avgpool.pretraining = True
    torch.testing.assert_close(network(images), build(name, "original").eval()(images))


def test_global_pools_inside_blocks_stay():
    assert swapped(build("torchvision/mobilenet_v3_small")) == {"avgpool": "global_awp"}


def test_strided_convolutions_are_swapped_on_request():
    with pytest.raises(InputError, match="pool=original"):
        build("own_nets.fixed", "avg")
    network = build("own_nets.fixed", "avg", swap_strided_convs=True)
    assert swapped(network) == {"model.0.pool": "avg"}
    assert network(torch.zeros(2, 3, 32, 32)).shape == (2, 5)


def test_a_transformer_takes_the_size_of_the_images():
    network = build("timm/test_vit", "original")
    assert network(torch.zeros(2, 3, 32, 32)).shape == (2, 5)


@pytest.mark.parametrize("name", ["timm/resnet10t", "torchvision/squeezenet1_1"])
def test_restoring_reads_no_weights(name, monkeypatch):
    refuse = Mock(side_effect=OSError("no network"))
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", refuse)
    if name.startswith("timm"):
        monkeypatch.setattr(pytest.importorskip("timm.models._builder"), "load_pretrained", refuse)
    with pytest.raises(InputError, match="no network"):
        build(name, pretrained=True)
    files = {"checkpoint_path": "missing.pth"} if name.startswith("timm") else {}
    assert isinstance(build(name, pretrained=True, restoring=True, **files), nn.Module)


def test_a_pretrained_model_keeps_its_weights_and_is_restored_as_it_was(monkeypatch):
    from torchvision.models import googlenet

    published = googlenet(init_weights=False).state_dict()
    monkeypatch.setattr(
        "torchvision.models._api.load_state_dict_from_url", lambda *_, **__: published
    )
    network, restored = (
        build("torchvision/googlenet", pretrained=True, restoring=restoring)
        for restoring in (False, True)
    )
    assert torch.equal(network.conv1.conv.weight, published["conv1.conv.weight"])
    restored.load_state_dict(network.state_dict())
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(restored.conv1.conv.weight, published["conv1.conv.weight"])
    assert restored.transform_input is network.transform_input is True
    assert torch.equal(restored.eval()(images), network.eval()(images))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("timm/resnet81", {}, "Did you mean timm/resnet"),
        ("timm/hf-hub:someone/model", {}, "no classification model"),
        ("torchvision/resnet_18", {}, "Did you mean torchvision/resnet18"),
        ("torchvision/resnet18.IMAGENET", {}, "Choose from: IMAGENET1K_V1"),
        ("torchvision/squeezenet1_1", {"pretrained": "no"}, "true or false"),
        ("torchvision/squeezenet1_1", {"pretrain": True}, "Did you mean pretrained"),
        ("torchvision/squeezenet1_1", {"side": 4}, "does not run on 4x4 images"),
        ("own_nets.net", {}, "Did you mean Net"),
        ("own_nets.Net", {"widht": 3}, "Did you mean width"),
        ("own_nets.fixed", {"outputs": 7}, "5 outputs for 7 classes"),
        ("no_such_module.Net", {}, "neither installed nor in"),
        ("convnet", {"batch_norm": "nope"}, "batch_norm must be true or false"),
        ("convnet", {"widths": 32}, "widths must be a list"),
    ],
)
def test_a_mistake_is_named(name, options, message):
    with pytest.raises(InputError, match=message):
        build(name, **options)
