"""Checkpoints of version 0.1.0, in which four methods have a scalar parameter."""

import copy

import pytest
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from rankpool import create_pool
from rankpool.cli import main
from tests.helpers import QUICK, assert_same_run, fit


def with_scalars(state):
    return apply_to_collection(state, torch.Tensor, lambda t: t[0] if t.shape == (1,) else t)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("mixed", torch.optim.AdamW),
        ("exp", torch.optim.NAdam),
        ("lp", lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9)),
        ("adapool", torch.optim.ASGD),
    ],
)
def test_a_layer_and_its_optimizer_go_on_exactly(name, kind):
    x, pools = torch.randn(2, 3, 6, 6), [create_pool(name, 3) for _ in range(2)]
    optimizers = [kind(pool.parameters()) for pool in pools]

    def step(index):
        optimizers[index].zero_grad()
        pools[index](x).square().mean().backward()
        optimizers[index].step()

    step(0)
    for source, target in (pools, optimizers):
        target.load_state_dict(with_scalars(copy.deepcopy(source.state_dict())))
    step(0)
    step(1)
    torch.testing.assert_close(*(pool.state_dict() for pool in pools), rtol=0, atol=0)
    torch.testing.assert_close(*(o.state_dict()["state"] for o in optimizers), rtol=0, atol=0)


def test_a_run_resumes_exactly(tmp_path):
    flags = [*QUICK, "--model.pool=mixed", "--finetune.start_epoch=null"]
    fit(tmp_path / "whole", *flags, "--trainer.max_epochs=2")
    fit(tmp_path / "old", *flags, "--trainer.max_epochs=1")
    for path in tmp_path.glob("old/checkpoints/*.ckpt"):
        saved = torch.load(path)
        saved |= {key: with_scalars(saved[key]) for key in ("state_dict", "optimizer_states")}
        torch.save(saved, path)
    main(["fit", f"--resume={tmp_path / 'old'}", "--trainer.max_epochs=2"])
    assert_same_run(tmp_path / "old", tmp_path / "whole")
