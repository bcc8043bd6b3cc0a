import subprocess
import sys

import pytest
import torch
from torch import nn

from rankpool.errors import InputError
from rankpool.pooling import (
    ImportancePool2d,
    accepts_option,
    create_pool,
    is_global,
    list_pools,
    register_pool,
)

pytestmark = pytest.mark.usefixtures("scratch_registry")

NAMES = """awp max avg strided subsample global_awp global_avg global_max ordinal owa median topk
rank_weighted softpool exp adapool lip dpp s3pool stochastic mixed gated random_mixed hybrid lp
fractional entropy blur"""


def test_built_in_names():
    assert set(list_pools()) >= set(NAMES.split())
    assert all(is_global(name) == name.startswith("global_") for name in NAMES.split())
    assert accepts_option("global_awp", "size")
    assert not accepts_option("global_avg", "size")
    assert not accepts_option("awp", "stride")


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("softpol", {}, "Did you mean softpool. Choose from: adapool, avg, awp"),
        ("AWP", {}, "Did you mean awp"),
        ("awp", {"int": "max"}, "Did you mean init. Choose from: init, sharing, frozen"),
        ("max", {"init": "max"}, "'max'.*There are none"),
        ("max", {"padding": 2}, "at most half"),
        ("dpp", {}, "channels, for the pooling method 'dpp', must be a positive integer"),
        ("awp", {"channels": 0}, "channels"),
    ],
)
def test_mistakes_are_explained(name, arguments, message):
    with pytest.raises(InputError, match=message):
        create_pool(name, **arguments)


def test_a_class_gets_the_arguments_it_declares_and_other_windows_are_refused():
    @register_pool("simple")
    class Simple(nn.Module):
        def __init__(self, kernel_size, gain):
            super().__init__()
            self.arguments = kernel_size, gain

    assert create_pool("simple", 8, 3, stride=(3, 3), gain=2).arguments == (3, 2)
    with pytest.raises(InputError, match="'simple' cannot do stride=2"):
        create_pool("simple", 8, 3, stride=2, gain=2)
    with pytest.raises(InputError, match=r"option 'gain' .* must be set"):
        create_pool("simple", 8)


def test_a_subclass_inherits_the_window():
    @register_pool("squares")
    class Squares(ImportancePool2d):
        def importance(self, x):
            return x**2

    assert create_pool("squares", 1, 3, 2, 1)(torch.ones(1, 1, 5, 5)).shape == (1, 1, 3, 3)


def test_a_name_cannot_be_taken_twice_or_left_out():
    with pytest.raises(InputError, match="already registered"):
        register_pool("awp")(nn.Identity)
    with pytest.raises(InputError, match="needs a name"):
        register_pool(nn.Identity)


def test_imports_stay_light():
    script = """
import sys, rankpool
assert "torch" not in sys.modules
rankpool.create_pool("awp", 3)
assert not {"lightning", "wandb", "numba", "torchvision", "timm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
