import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from rankpool import AWPool1d, AWPool2d, AWPool3d, GlobalAWPool2d, create_pool, share_weights
from rankpool.errors import InputError

MAP = torch.tensor([[[[1.0, 3, 2, 5], [2, 1, 4, 2], [5, 2, 3, 1], [1, 3, 2, 4]]]])


def test_worked_map():
    assert AWPool2d(2, init="exact_max")(MAP).flatten().tolist() == [3, 5, 5, 4]
    assert AWPool2d(2, init="avg")(MAP).flatten().tolist() == [1.75, 3.25, 2.75, 2.5]
    assert GlobalAWPool2d(size=4)(MAP).item() == 2.5625


@pytest.mark.parametrize(
    ("layer", "reference", "shape"),
    [(AWPool1d, F.max_pool1d, (2, 3, 7)), (AWPool3d, F.max_pool3d, (2, 3, 4, 5, 4))],
)
def test_other_dimensions(layer, reference, shape):
    x = torch.randn(shape)
    assert torch.equal(layer(2, init="exact_max")(x), reference(x, 2))


def test_starts():
    assert_close(AWPool2d(2, init="max").weights, torch.tensor([0.98] + [0.02 / 3] * 3))
    stem = AWPool2d(3, init="max").weights
    assert stem[0].item() == pytest.approx(0.98)
    assert 0 < stem[4:].sum() < 0.003
    assert AWPool2d(1, init="max").weights.tolist() == [1]
    assert AWPool2d(2, init="exact_max").double().weights.tolist() == [1, 0, 0, 0]
    assert AWPool2d(2, init=[0.5, 0, 0.5, 0]).weights.tolist() == [0.5, 0, 0.5, 0]
    assert AWPool2d(2, init="exact_max").logits.isfinite().all()
    assert AWPool2d(2, init="max", channels=5).weights.shape == (5, 4)
    gaussian = AWPool2d(2, init="gaussian", channels=200)
    assert gaussian.logits.std().item() == pytest.approx(1, abs=0.15)


def test_the_default_start_halves_from_rank_to_rank():
    assert_close(AWPool2d(2).weights, torch.tensor([8.0, 4, 2, 1]) / 15)
    assert_close(AWPool1d(3, channels=2).weights, torch.tensor([[4.0, 2, 1]] * 2) / 7)
    assert GlobalAWPool2d(400, init="geometric").half().logits.isfinite().all()


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ("maxx", "Did you mean max"),
        ([0.5, 0.5], r"shape \(2,\)"),
        ([1, 0, 0, -1], "sum to 1"),
        ([4, 3, 2, 1], "sum to 1"),
        ([math.nan, 0, 0, 0], "sum to 1"),
        ({}, "a name or a list"),
        (["a", "b", "c", "d"], "a name or a list"),
    ],
)
def test_bad_starts_are_refused(init, message):
    with pytest.raises(InputError, match=message):
        AWPool2d(2, init=init)


def test_set_weights_keeps_the_parameter():
    pool = AWPool2d(2, channels=2)
    logits = pool.logits
    pool.set_weights([0.4, 0.3, 0.2, 0.1])
    assert pool.logits is logits
    assert_close(pool.weights, torch.tensor([[0.4, 0.3, 0.2, 0.1]] * 2))


def test_reset_parameters_restores_the_start_of_a_meta_layer():
    with torch.device("meta"):
        pool = AWPool2d(2, init=[0.4, 0.3, 0.2, 0.1])
    pool.to_empty(device="cpu").reset_parameters()
    assert_close(pool.weights, torch.tensor([0.4, 0.3, 0.2, 0.1]))


def test_pretraining_is_max_pooling_with_a_zero_gradient_for_the_logits():
    pool = AWPool2d(3, 2, 1)
    pool.pretraining = True
    x = torch.randn(2, 3, 7, 8).relu().requires_grad_()
    actual, expected = pool(x), F.max_pool2d(x, 3, 2, 1)
    assert torch.equal(actual, expected)
    grad_x, grad_logits = torch.autograd.grad(actual.sum(), (x, pool.logits))
    assert torch.equal(grad_x, torch.autograd.grad(expected.sum(), x)[0])
    assert not grad_logits.any()
    assert list(pool.state_dict()) == ["logits", "pretraining"]


@pytest.mark.parametrize("size", [(1, 1), (7, 7), (5, 12)])
def test_global_layer_takes_any_size(size):
    x = torch.randn(2, 3, *size)
    assert_close(GlobalAWPool2d()(x), F.adaptive_avg_pool2d(x, 1))
    pool = GlobalAWPool2d(init="gaussian")
    pool.pretraining = True
    assert_close(pool(x), F.adaptive_avg_pool2d(x, 1))
    pool.replaces = "max"
    assert_close(pool(x), F.adaptive_max_pool2d(x, 1))


def test_half_precision_keeps_the_average_exact():
    weights = AWPool2d(3, init="avg").bfloat16().weights
    assert weights.sum().item() == pytest.approx(1, abs=1e-6)


def test_registry_options():
    assert create_pool("awp", 8).logits.shape == (4,)
    assert create_pool("awp", 8, sharing="channel").logits.shape == (8, 4)
    assert create_pool("global_awp", 8, size=(2, 3)).logits.shape == (6,)
    assert not create_pool("awp", 8, frozen=True).logits.requires_grad
    with pytest.raises(InputError, match="size must be"):
        create_pool("global_awp", 8, size=0)


def test_network_sharing_ties_like_layers_and_survives_copying():
    first, second = (create_pool("awp", 8, sharing="network") for _ in range(2))
    wider = create_pool("awp", 8, 3, sharing="network")
    model = nn.Sequential(first, second, wider, create_pool("awp", 8))
    share_weights(model)
    assert first.logits is second.logits
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [value.numel() for value in twin.parameters()] == [4, 9, 4]
