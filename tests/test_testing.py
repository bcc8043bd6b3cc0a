"""`check_pool` passes what a researcher would write, and names what is wrong with the rest."""

import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rankpool import register_pool, swap_pooling
from rankpool.errors import InputError
from rankpool.testing import check_pool

pytestmark = pytest.mark.usefixtures("scratch_registry")


class Midrange(nn.MaxPool2d):
    def __init__(self, kernel_size, stride):
        super().__init__(kernel_size, stride)

    def forward(self, x):
        return (super().forward(x) - super().forward(-x)) / 2


class Unfolding(nn.Module):
    """For square windows on batches only, with a scalar parameter, and a refusal of its own."""

    def __init__(self, kernel_size, stride, padding):
        super().__init__()
        if padding:
            raise NotImplementedError("padding is not supported")
        self.side, self.stride = kernel_size, stride
        self.sharpness = nn.Parameter(torch.tensor(1.0))
        self.bias = nn.Parameter(torch.zeros(kernel_size**2, 1))

    def forward(self, x):
        n, c, h, _ = x.shape
        cells = F.unfold(x.float(), self.side, stride=self.stride).view(n, c, self.side**2, -1)
        y = ((self.sharpness * cells + self.bias).softmax(2) * cells).sum(2)
        return y.view(n, c, (h - self.side) // self.stride + 1, -1)

    def penalty(self):
        return self.bias.square().sum()


class Gated(nn.Module):
    def __init__(self, channels, **window):
        super().__init__()
        self.max, self.drop = nn.MaxPool2d(**window), nn.Dropout(0.2)
        self.gate = nn.Sequential(
            nn.Conv2d(channels, channels // 4, 1), nn.BatchNorm2d(channels // 4), nn.ReLU()
        ).append(nn.Conv2d(channels // 4, channels, 1))

    def forward(self, x):
        return self.max(self.drop(x) * self.gate(x).sigmoid())


class EvenOnly(nn.Module):
    def forward(self, x):
        if x.shape[2] % 2 or x.shape[3] % 2:
            raise ValueError("mine needs an even height and width")
        return x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).amax((3, 5))


class GeM(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = nn.Parameter(torch.tensor(3.0))

    def forward(self, x):
        return F.adaptive_avg_pool2d(x.clamp(min=1e-6) ** self.p, 1) ** (1 / self.p)


@pytest.mark.parametrize(
    ("method", "refused"),
    [(Midrange, 3), (Unfolding, 3), (Gated, 0), (EvenOnly, 4), (GeM, 0)],
)
def test_plain_pytorch_passes_and_leaves_the_generators_alone(method, refused):
    register_pool("mine", is_global=method is GeM)(method)
    before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    with torch.no_grad():
        assert len(check_pool("mine")) == refused
    after = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    assert after == before


def test_a_swap_gives_a_square_window_as_one_number():
    register_pool("mine")(Unfolding)
    swap_pooling(model := nn.Sequential(nn.MaxPool2d(3, 2)), "mine")
    assert model(torch.randn(1, 2, 7, 7)).shape == (1, 2, 3, 3)


def register(formula, **members):
    class Faulty(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.unsaved = nn.Parameter(torch.ones(1)), torch.rand(())
            self.register_buffer("one", torch.ones(()), persistent=False)

        def forward(self, x):
            return formula(self, x)

    register_pool("mine")(type("Mine", (Faulty,), members))


def halve(pool, x):
    return pool.gain * F.avg_pool2d(x, 2)


@pytest.mark.parametrize(
    ("rule", "formula", "said"),
    [
        ("shape", lambda p, x: p.gain * x[..., ::2, ::2], r"\(2, 16, 4, 5\), not \(2, 16, 3, 4\)"),
        ("input", lambda p, x: halve(p, x.relu_()), "changed its input"),
        ("layout", lambda p, x: halve(p, x.view(-1).view(x.shape)), "test_testing.py:"),
        ("batch", lambda p, x: halve(p, x - x.mean()), "an image alone"),
        ("finite", lambda p, x: p.gain * F.avg_pool2d(x**2, 2).sqrt(), "zeros.*\n.*of the input"),
        ("gradients", lambda p, x: halve(p, x + 0.2 * x.detach()), "the input is 1.% off"),
        ("gradients", lambda p, x: halve(p, x) * p.gain.detach(), "gain is (49|50)% off"),
        ("parameters", lambda p, x: F.avg_pool2d(x, 2), "No gradient reaches gain"),
        ("randomness", lambda p, x: halve(p, x) + random.random(), "random in evaluation"),
        ("randomness", lambda p, x: halve(p, x) + np.random.default_rng().random(), "One seed"),
        ("state", lambda p, x: halve(p, x) * p.unsaved, "A loaded layer differs"),
    ],
)
def test_a_fault_is_named_with_its_rule(rule, formula, said):
    register(formula)
    with pytest.raises(AssertionError, match=rf"\n{rule}: .+\n(    .*\n)*?    .*{said}"):
        check_pool("mine")


@pytest.mark.parametrize(
    ("rule", "members"),
    [
        ("parameters", {"penalty": lambda pool: torch.ones(2)}),
        ("values", {"learned_values": lambda pool: {"gain": pool.gain / 0}}),
        ("capture", {"capturable": True}),
    ],
)
def test_optional_members_are_checked_and_a_rule_can_be_skipped(rule, members):
    register(lambda pool, x: halve(pool, x) * x.isfinite().all().item(), **members)
    with pytest.raises(AssertionError, match=rf"breaks 1 rule\(s\).\n\n{rule}: "):
        check_pool("mine")
    check_pool("mine", skip=[rule])


def test_strict_rules_can_fail():
    def formula(pool, x):
        height = int(x.shape[-2]) // 2 if x.any() else 0
        return (halve(pool, x) * pool.one)[..., :height, :].exp()

    register(formula)
    with pytest.raises(AssertionError) as failure:
        check_pool("mine", channels=3, strict=True)
    broken = set(re.findall(r"^(\w+): ", str(failure.value), re.MULTILINE))
    expected = "formats range in_place copies host fx jit quantization meta"
    assert broken >= set(expected.split())


def test_an_unknown_method_option_or_rule_is_refused():
    for name, arguments in [("no", {}), ("max", {"no": 1}), ("max", {"skip": ["no"]})]:
        with pytest.raises(InputError, match="'no'"):
            check_pool(name, **arguments)
