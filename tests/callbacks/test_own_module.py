"""The callbacks in someone else's LightningModule."""

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from rankpool import AWPool2d, parameter_groups
from rankpool.callbacks import PretrainThenFinetune, WeightTrajectories
from rankpool.errors import InputError

IMAGES = torch.randn(8, 1, 8, 8, generator=torch.Generator().manual_seed(0))


class Own(L.LightningModule):
    def __init__(self, grouped=False, **pool):
        super().__init__()
        torch.manual_seed(0)
        self.grouped, self.rates = grouped, []
        self.body = nn.Sequential(nn.Conv2d(1, 2, 3), AWPool2d(2, **pool))
        self.network = nn.Linear(1, 1)  # not what it is in our tasks

    def training_step(self, x):
        self.rates.append([group["lr"] for group in self.trainer.optimizers[0].param_groups])
        self.log("age", float(self.global_step))
        return self.body(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(
            parameter_groups(self) if self.grouped else self.parameters(), 0.01
        )


def fit(module, *callbacks, ckpt_path=None, **options):
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        accelerator="cpu", callbacks=[*callbacks], enable_checkpointing=saves, **quiet, **options
    )
    trainer.fit(module, DataLoader(IMAGES, 4), ckpt_path=ckpt_path)
    return trainer


def test_rates_are_set_or_refused():
    fit(plain := Own(), PretrainThenFinetune(1, lr=0.5), max_steps=3)
    assert plain.rates == [[0.01], [0.01], [0.5]]
    fit(grouped := Own(grouped=True), PretrainThenFinetune(1, pool_lr=0.5), max_steps=3)
    assert grouped.rates[1:] == [[0.01, 0.1], [0.01, 0.5]]
    with pytest.raises(InputError, match="parameter_groups"):
        fit(Own(), PretrainThenFinetune(1, pool_lr=0.5), max_epochs=2)
    with pytest.raises(InputError, match="need a start_epoch"):
        PretrainThenFinetune(lr=0.5)


@pytest.mark.parametrize(
    "limit", [{"max_steps": 4}, {"max_epochs": 2}, {"max_steps": 2, "accumulate_grad_batches": 2}]
)
def test_a_limit_that_ends_training_before_the_switch_is_refused(limit):
    with pytest.raises(InputError, match="would end before it"):
        fit(module := Own(), PretrainThenFinetune(2), **limit)
    assert module.rates == []


def test_a_checkpoint_remembers_its_phase(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(Own(), PretrainThenFinetune(1), saver, max_epochs=2)
    before, after = (Own.load_from_checkpoint(tmp_path / f"epoch={e}.ckpt").body[1] for e in (0, 1))
    assert torch.equal(before(IMAGES), nn.MaxPool2d(2)(IMAGES))
    assert not torch.equal(after(IMAGES), nn.MaxPool2d(2)(IMAGES))
    before.load_state_dict(after.state_dict())
    assert torch.equal(before(IMAGES), after(IMAGES))


def test_the_best_checkpoint_is_a_fine_tuned_one(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", monitor="age")  # the earliest would win
    fit(Own(), PretrainThenFinetune(2), saver, max_epochs=4)
    assert saver.best_model_path == str(tmp_path / "epoch=2.ckpt")


@pytest.mark.parametrize("bare", [False, True])
def test_weights_come_from_any_checkpoint_or_state_dict(bare, tmp_path):
    trainer, path = fit(source := Own(), max_epochs=1), tmp_path / "own.ckpt"
    torch.save(source.state_dict(), path) if bare else trainer.save_checkpoint(path)
    fit(module := Own(), PretrainThenFinetune(lr=0, weights_from=path), max_epochs=1)
    torch.testing.assert_close(module.state_dict(), source.state_dict())


def test_only_a_start_that_nobody_chose_or_loaded_is_replaced():
    loaded = Own()
    loaded.load_state_dict(Own(init="avg").state_dict())
    for module, top in [(Own(), 0.98), (Own(init="gaussian"), None), (loaded, 0.25)]:
        top = top or module.body[1].weights[0].item()
        fit(module, PretrainThenFinetune(0, lr=0), max_epochs=1)
        assert module.body[1].weights[0].item() == pytest.approx(top)


def test_trajectories_count_each_epoch_once_across_a_resume_and_plot_themselves(tmp_path):
    callbacks = PretrainThenFinetune(1), WeightTrajectories(), ModelCheckpoint(tmp_path, "{step}")
    fit(Own(), *callbacks, max_steps=4)
    module, history = Own(), WeightTrajectories()
    fit(module, PretrainThenFinetune(1), history, ckpt_path=tmp_path / "step=4.ckpt", max_steps=8)
    top = history.table().query("layer == 'body.1' and rank == 1").value
    assert list(top.duplicated()) == [
        False,
        True,
        False,
        False,
        False,
    ]  # it waits while pretraining
    assert (len(top), top.iloc[-1]) == (5, module.body[1].weights[0].item())
    (axes,) = history.plot(tmp_path / "weights.png").axes
    assert [line.get_label() for line in axes.lines if line.get_label()[0] != "_"] == list("1234")
    assert (tmp_path / "weights.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="Nothing was recorded"):
        WeightTrajectories().plot()
