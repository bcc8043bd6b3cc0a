import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close

from rankpool import AWPool, AWPool2d, GlobalAWPool2d, parameter_groups, swap_pooling
from rankpool.errors import InputError


def small_model():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.MaxPool2d(2),
        nn.Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6), nn.AvgPool2d(2)),
        nn.AdaptiveAvgPool2d(1),
    )


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def as_replaced(model):
    for module in model.modules():
        if isinstance(module, AWPool):
            module.pretraining = True
    return model


def assert_swap_is_exact(module, shapes):
    model = nn.Sequential(module)
    assert len(swap_pooling(model)) == 1
    if "Max" in type(module).__name__:
        as_replaced(model)
    for shape in shapes:
        x = torch.randn(shape)
        assert_close(model(x), module(x))


@pytest.mark.parametrize(
    "module",
    [
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(2),
        nn.AvgPool2d(3, 2, 1),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(2, 2, (1, 0), ceil_mode=True),
        nn.AdaptiveAvgPool2d((1, 1)),
        nn.AdaptiveMaxPool2d(1),
    ],
    ids=repr,
)
def test_awp_starts_at_what_it_replaces(module):
    assert_swap_is_exact(module, [(2, 3, 7, 8), (2, 3, 3, 6), (3, 5, 5)])


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.MaxPool1d(2), (2, 3, 9)),
        (nn.AvgPool1d(2, padding=1), (2, 3, 9)),
        (nn.AdaptiveAvgPool1d(1), (2, 3, 9)),
        (nn.AvgPool3d(2), (2, 3, 4, 5, 4)),
        (nn.AdaptiveMaxPool3d(1), (2, 3, 2, 3, 2)),
    ],
    ids=repr,
)
def test_other_dimensions(module, shape):
    assert_swap_is_exact(module, [shape, shape[1:]])


@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (2, 2), (2, 1)])
def test_timms_same_padded_pools(kernel, stride):
    layers = pytest.importorskip("timm.layers.pool2d_same")
    shapes = [(2, 3, 7, 8), (2, 3, 1, 2)]
    for module in (
        layers.MaxPool2dSame(kernel, stride),
        layers.AvgPool2dSame(kernel, stride),
        layers.AvgPool2dSame(kernel, stride, count_include_pad=False),
    ):
        assert_swap_is_exact(module, shapes)
    model, x = nn.Sequential(layers.MaxPool2dSame(kernel, stride)), torch.randn(shapes[0])
    expected = model(x)
    swap_pooling(model, "topk", k=1)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    ("pool_type", "layout"), [("avg", "NCHW"), ("fast", "NCHW"), ("avg", "NHWC")]
)
def test_timms_global_pools(pool_type, layout, flatten):
    layers = pytest.importorskip("timm.layers")
    assert_swap_is_exact(layers.SelectAdaptivePool2d(1, pool_type, flatten, layout), [(2, 3, 4, 5)])


def test_a_global_max_pool_stays_near_max_on_a_large_map():
    model, x = nn.Sequential(nn.AdaptiveMaxPool2d(1)), torch.zeros(1, 1, 20, 20)
    x[..., 3, 4] = 1
    swap_pooling(model)
    assert 0.98 <= model(x).item() < 1


def test_vgg16_gains_twenty_parameters():
    with torch.device("meta"):
        model = torchvision.models.vgg16()
    before = count_parameters(model)
    assert swap_pooling(model) == [f"features.{index}" for index in (4, 9, 16, 23, 30)]
    assert count_parameters(model) - before == 20


def test_a_resnet_keeps_its_output_and_trains_its_new_weights():
    torch.manual_seed(0)
    model, x = torchvision.models.resnet18().eval(), torch.randn(1, 3, 64, 64)
    expected = model(x)
    assert swap_pooling(model) == ["maxpool", "avgpool"]
    assert (model.maxpool.replaces, model.avgpool.replaces) == ("max", "avg")
    optimizer = torch.optim.SGD(parameter_groups(model)[1:], lr=1)
    actual = model(x)
    assert (actual - expected).norm() < 0.03 * expected.norm()
    actual.sum().backward()
    optimizer.step()
    assert model.avgpool.logits.any()


def test_strided_convolutions_become_dense_and_keep_their_weights():
    model = torchvision.models.resnet18().eval()
    weight, keys = model.layer2[0].conv1.weight, set(model.state_dict())
    swapped = swap_pooling(model, strided_convs=True, only="layer2")
    assert swapped == ["layer2.0.conv1", "layer2.0.downsample.0"]
    assert model.layer2[0].conv1.weight is weight
    assert set(model.state_dict()) - keys == {f"{path}.pool.logits" for path in swapped}
    assert model.layer2(torch.randn(1, 64, 7, 8)).shape == (1, 128, 4, 4)


@pytest.mark.parametrize(("kernel", "padding"), [(1, 0), (2, 0), (3, 0), (3, 1)])
def test_a_dense_convolution_then_subsampling_is_the_strided_one(kernel, padding):
    conv, x = nn.Conv2d(3, 4, kernel, 2, padding), torch.randn(2, 3, 7, 8)
    model = nn.Sequential(conv)
    swap_pooling(model, "subsample", strided_convs=True)
    assert_close(pickle.loads(pickle.dumps(model))(x), conv(x))


@pytest.mark.parametrize(
    ("name", "only", "expected"),
    [
        ("awp", None, ["1", "2.2", "3"]),
        ("softpool", None, ["1", "2.2"]),
        ("global_max", None, ["3"]),
        ("awp", "2", ["2.2"]),
        ("awp", ["3", "*.2"], ["2.2", "3"]),
        ("awp", lambda name, module: isinstance(module, nn.MaxPool2d), ["1"]),
    ],
)
def test_which_modules_are_swapped(name, only, expected):
    model = small_model()
    before = dict(model.named_modules())
    assert swap_pooling(model, name, only=only) == expected
    assert [path for path in before if model.get_submodule(path) is not before[path]] == expected


def test_device_dtype_and_mode_are_kept():
    model = small_model().eval()
    model[2].to("meta", torch.float64)
    swap_pooling(model)
    assert (model[1].logits.device.type, model[1].logits.dtype) == ("cpu", torch.float32)
    assert (model[3].logits.device.type, model[3].logits.dtype) == ("meta", torch.float64)
    assert not any(module.training for module in model.modules())


def test_widths_are_found_without_disturbing_the_model():
    model = small_model()
    statistics = copy.deepcopy(model[2][1].state_dict())
    swap_pooling(model, sharing="channel")
    assert [len(pool.logits) for pool in (model[1], model[2][2], model[3])] == [4, 6, 6]
    assert_close(model[2][1].state_dict(), statistics)
    assert all(module.training for module in model.modules())


def test_an_example_gives_widths_and_the_global_size():
    model = nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    with pytest.raises(InputError, match="Pass example_input="):
        swap_pooling(model, "ordinal")
    swap_pooling(model, sharing="channel", example_input=torch.zeros(1, 5, 6, 8))
    assert model[0].logits.shape == (5, 4)
    assert isinstance(model[1], GlobalAWPool2d)
    assert model[1].size == (3, 4)


def test_a_module_used_twice_stays_one():
    pool = nn.MaxPool2d(2)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), pool, nn.Conv2d(4, 6, 1), pool)
    with pytest.raises(InputError, match=r"'1'.*\[4, 6\] channels"):
        swap_pooling(model, "dpp")
    assert swap_pooling(model) == ["1", "3"]
    assert isinstance(model[1], AWPool2d)
    assert model[1] is model[3]


def test_network_sharing():
    model = nn.Sequential(nn.MaxPool2d(2), nn.MaxPool2d(2), nn.AvgPool2d(2))
    swap_pooling(model, sharing="network")
    assert model[0].logits is model[1].logits
    assert model[2].weights.tolist() == [0.25] * 4


class Doubled(nn.MaxPool2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("module", "name", "message"),
    [
        (nn.AvgPool2d(2, divisor_override=1), "awp", "divisor_override"),
        (nn.MaxPool2d(2, return_indices=True), "awp", "return_indices"),
        (Doubled(2), "awp", "Doubled has a forward method of its own"),
        (nn.MaxPool1d(2), "softpool", "it is 1d"),
        (nn.MaxPool2d(2, dilation=2), "s3pool", "'s3pool' cannot do dilation"),
    ],
)
def test_a_refusal_names_the_module_and_changes_nothing(module, name, message):
    model = nn.Sequential(nn.MaxPool2d(2), module)
    with pytest.raises(InputError, match=f"Cannot swap '1': .*{message}"):
        swap_pooling(model, name)
    assert type(model[0]) is nn.MaxPool2d


class Functional(nn.Module):
    def forward(self, x):
        return F.max_pool2d(x, 2)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (Functional(), {}, "F.max_pool2d in forward"),
        (nn.MaxPool2d(2), {}, "itself a pool"),
        (nn.Sequential(nn.AdaptiveAvgPool2d(7)), {}, "nothing to swap"),
        (nn.Sequential(nn.Conv2d(1, 1, 3, 2)), {}, "strided_convs=True"),
        (nn.Sequential(nn.AdaptiveAvgPool2d(1)), {"name": "lp"}, "global pools are replaced only"),
        (nn.Sequential(AWPool2d(2)), {}, "registered methods already: 0"),
        (small_model(), {"only": "features"}, "'features' names none of: 1, 2.2, 3"),
        (small_model(), {"only": lambda name, module: False}, "chooses none"),
        (small_model(), {"int": "max"}, "Did you mean init"),
    ],
)
def test_having_nothing_to_swap_is_explained(model, arguments, message):
    with pytest.raises(InputError, match=message):
        swap_pooling(model, **arguments)
