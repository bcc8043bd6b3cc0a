"""The tasks in a plain Trainer, on other people's modules and data, and changed by subclassing."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rankpool import AWPool2d, named_pools
from rankpool.data import Digits
from rankpool.errors import InputError
from rankpool.tasks import Classifier, MatchingNetwork
from tests.probes import PlainDigits

ADAM = {"class_path": "torch.optim.Adam", "init_args": {"lr": 0.02}}
SMALL = {"network_options": {"widths": [8], "hidden": []}, "optimizer": ADAM, "seed": 0}


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(
        **{"accelerator": "cpu", "max_epochs": 2, "enable_model_summary": False} | quiet | options
    )


class Tutorial(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.pool, self.linear = nn.Conv2d(1, 8, 3), nn.MaxPool2d(2), nn.Linear(72, 10)

    def forward(self, x):
        return self.linear(self.pool(self.conv(x).relu()).view(-1, 72))  # needs contiguous maps


NETWORKS = {
    "name": lambda: Classifier(**SMALL),
    "module": lambda: Classifier(Tutorial(), pool="awp", optimizer=ADAM),
    "no pooling": lambda: Classifier(
        nn.Sequential(nn.Flatten(), nn.Linear(64, 10)),
        optimizer=lambda p: torch.optim.Adam(p, 0.05),
    ),
}


@pytest.mark.parametrize("source", ["loaders", "datamodule", "ours"])
@pytest.mark.parametrize("network", NETWORKS)
def test_any_network_learns_from_any_data_and_is_restored(network, source, tmp_path):
    task, fitter = NETWORKS[network](), trainer()
    data = Digits(batch_size=64) if source == "ours" else PlainDigits()
    data.setup("fit")
    if source == "loaders":
        fitter.fit(task, data.train_dataloader(), data.val_dataloader())
    else:
        fitter.fit(task, datamodule=data)
    assert fitter.callback_metrics["val/acc"] > 0.8
    assert len(named_pools(task)) == (network != "no pooling")
    fitter.save_checkpoint(path := tmp_path / "task.ckpt")
    scores = fitter.test(task, data.test_dataloader(), verbose=False)
    assert len(task.results["class_accuracy"]) == 10
    fresh = NETWORKS[network]()
    assert trainer().test(fresh, data.test_dataloader(), path, verbose=False) == scores
    predicted = torch.cat(trainer().predict(fresh, data.test_dataloader()))
    assert predicted.shape == (task.results["count"], 10)


def test_a_module_is_changed_only_on_request():
    assert type(Classifier(Tutorial()).network.pool) is nn.MaxPool2d
    swapped = Classifier(Tutorial(), pool="awp", pool_options={"sharing": "layer"}).network
    assert type(swapped.pool) is AWPool2d
    assert Classifier(swapped, pool="awp").network.pool is swapped.pool
    with pytest.raises(InputError, match="no pooling module for 'avg'"):
        Classifier(nn.Linear(1, 1), pool="avg")


def test_the_classes_are_the_data_sets_own_if_it_names_them():
    images = TensorDataset(torch.randn(4, 1, 8, 8), torch.zeros(4, dtype=torch.int32))
    images.classes = ["a", "b", "c"]
    trainer(max_epochs=1).fit(task := Classifier(**SMALL), DataLoader(images, 2))
    assert task.spec.classes == ("a", "b", "c")


def test_a_matching_network_takes_a_module_and_a_loader_of_episodes():
    torch.manual_seed(0)
    support, query = torch.arange(3).view(1, 3, 1), torch.arange(3, 6)[None]
    episodes = [
        (torch.randn(3, 1, 8, 8).repeat(2, 1, 1, 1), query - 3, support, query) for _ in range(4)
    ]
    task, loader = (
        MatchingNetwork(Tutorial(), pool="awp", cosine_scale=9),
        DataLoader(episodes, None),
    )
    (fitter := trainer()).fit(task, loader)
    assert fitter.test(task, loader, verbose=False)[0]["test/acc"] == 1
    with pytest.raises(InputError, match="few-shot batch"):
        trainer().fit(MatchingNetwork(), PlainDigits())


def test_weight_averaging_gets_a_network_that_is_built_for_the_data():
    averaging, task = StochasticWeightAveraging(0.01, 1), Classifier(**SMALL)
    trainer(max_epochs=3, callbacks=averaging).fit(task, Digits())
    torch.testing.assert_close(task.state_dict(), averaging.state_dict()["average_model_state"])


def test_another_loss_is_trained_on_and_the_scores_stay_cross_entropy():
    class Contrary(Classifier):
        def loss(self, log_probs, labels):
            return F.nll_loss(log_probs, (labels + 1) % 10)

    (fitter := trainer()).fit(Contrary(**SMALL), Digits(batch_size=64))
    metrics = fitter.callback_metrics
    assert metrics["train/loss"] < 1 < 3 < metrics["val/loss"]
    assert metrics["val/acc"] < 0.1


def test_an_overridden_training_step_keeps_schedule_rates_and_validation():
    class Own(Classifier):
        def training_step(self, batch, batch_idx):
            images, labels = batch
            return F.nll_loss(self(images), labels)

    plateau = {
        "class_path": "torch.optim.lr_scheduler.ReduceLROnPlateau",
        "init_args": {"patience": 0, "threshold": 0.99},
    }
    found = []
    for kind in (Classifier, Own):
        fitter = trainer(max_epochs=3, limit_train_batches=3)
        fitter.fit(kind(**SMALL, pool_lr=0.5, lr_scheduler=plateau), Digits(training_seed=0))
        found.append({k: float(v) for k, v in fitter.callback_metrics.items() if "train" not in k})
    assert found[0] == found[1]
    assert (found[1]["lr/network"], found[1]["lr/pool"]) == pytest.approx((0.002, 0.05))


def test_owas_penalties_reach_the_loss_and_the_log():
    found = {}
    for factor in (0, 10):
        task = Classifier(
            **SMALL, pool="owa", pool_options={"penalty_weights": [factor, 0, factor]}
        )
        (fitter := trainer()).fit(task, Digits(batch_size=64, training_seed=0))
        found[factor] = float(task.network.pool1.penalties().detach().sum())
        assert ("train/penalty" in fitter.callback_metrics) == bool(factor)
    assert found[10] < found[0] / 5
    terms = task.network.pool1.penalties()
    torch.testing.assert_close(task.penalty(), 10 * (terms[0] + terms[2]))


def test_the_seed_is_an_argument():
    states = []
    for surroundings, seed in [(1, 5), (2, 5), (2, 6)]:
        torch.manual_seed(surroundings)
        task = Classifier(**SMALL | {"seed": seed})
        trainer(max_steps=2).fit(task, Digits(training_seed=seed))
        states.append(task.network.conv1.weight)
    assert torch.equal(states[0], states[1])
    assert not torch.equal(states[1], states[2])
