import copy

import pytest
import torch
from torch import nn

from rankpool import (
    AWPool2d,
    create_pool,
    learned_values,
    named_pools,
    parameter_groups,
    register_pool,
)


def test_named_pools_finds_outer_pools_also_in_a_copy():
    model = nn.Sequential(
        nn.Conv2d(2, 2, 1), create_pool("max"), AWPool2d(2), create_pool("dpp", 2, full=True)
    )
    assert list(named_pools(copy.deepcopy(model))) == ["1", "2", "3"]


def test_only_the_network_decays_and_the_pool_has_its_rate():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), AWPool2d(2))
    optimizer = torch.optim.AdamW(parameter_groups(model, 0.05), lr=1e-3, weight_decay=0.1)
    settings = [(g["name"], g["lr"], g["weight_decay"]) for g in optimizer.param_groups]
    assert settings == [("network", 1e-3, 0.1), ("pool", 0.05, 0)]
    optimizer = torch.optim.SGD(parameter_groups(model[0]), lr=1e-3)
    assert [len(group["params"]) for group in optimizer.param_groups] == [2, 0]


@pytest.mark.parametrize(
    ("pools", "given", "rate"),
    [
        (["awp", "max", "strided", "global_awp"], {}, 0.1),
        (["awp"], {"pool_lr": None}, 0.3),
        (["mixed"], {}, 0.3),
        (["lip", "global_awp"], {}, 0.3),
    ],
)
def test_only_awps_logits_have_a_default_rate(pools, given, rate):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), *(create_pool(name, 2) for name in pools))
    assert torch.optim.SGD(parameter_groups(model, **given), lr=0.3).param_groups[1]["lr"] == rate


def test_learned_values_are_snapshots():
    pool = create_pool("exp", beta=2)
    values = learned_values(pool)
    pool.beta.data.fill_(5)
    assert values == {"beta": 2}


@pytest.mark.usefixtures("scratch_registry")
def test_a_users_class_shows_its_parameters():
    @register_pool("mine")
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(()))
            self.table = nn.Parameter(torch.ones(100))

    model = nn.Sequential(Mine())
    torch.testing.assert_close(learned_values(named_pools(model)["0"]), model[0].state_dict())
    assert len(parameter_groups(model)[1]["params"]) == 2
