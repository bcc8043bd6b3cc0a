"""Values per channel: the tables keep their mean, and the pictures show every one."""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import WandbLogger
from torch import nn

from rankpool import AWPool2d, register_pool
from rankpool.callbacks import WeightTrajectories
from rankpool.runs.provenance import describe_model
from rankpool.studies.report import weight_figures

# Their mean is average pooling, which none of them is.
WEIGHTS = np.eye(4)[[2, 0, 3, 1] * 5]


def recorded(pool, epochs=2):
    history = WeightTrajectories()
    for epoch in range(-1, epochs):
        history.record(nn.Sequential(pool), epoch)
    return history


def logged(history):
    logger = Mock(WandbLogger)
    history.on_train_end(SimpleNamespace(loggers=[logger], is_global_zero=True), None)
    return [key for call in logger.experiment.log.call_args_list for key in call.args[0]]


def test_the_plot_and_wandb_show_each_channel_and_checkpoints_only_the_mean():
    history = recorded(AWPool2d(2, init=WEIGHTS, channels=20))
    assert list(history.table().value) == [0.25] * 12
    assert history.state_dict()["history"]["0"]["weights"].shape == (3, 4)
    lines, channels = history.plot().axes
    assert lines.get_ylabel() == "weights, mean of channels"
    np.testing.assert_array_equal(channels.images[0].get_array(), np.eye(4).repeat(5, 1))
    assert logged(history) == ["trajectories/0/weights", "channels/0/weights"]
    assert logged(recorded(AWPool2d(2))) == ["trajectories/0/weights"]


def test_a_picture_that_wandb_cannot_take_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr("wandb.Image", Mock(side_effect=OSError("no space")))
    with pytest.warns(UserWarning, match="no space"):
        assert logged(recorded(AWPool2d(2, channels=3))) == []


def test_a_resumed_run_with_no_epoch_left_still_shows_them():
    pool, resumed = AWPool2d(2, init=WEIGHTS, channels=20), WeightTrajectories()
    resumed.load_state_dict(recorded(pool).state_dict())
    resumed.on_fit_end(None, nn.Sequential(pool))
    assert resumed.plot().axes[1].images[0].get_array().shape == (4, 20)


def test_the_report_shows_each_channel_of_each_seed():
    table = recorded(AWPool2d(2, init=WEIGHTS, channels=20)).table()
    records = []
    for seed, weights in enumerate((WEIGHTS, np.eye(4)[[0] * 20])):
        folder = SimpleNamespace(seed=seed, read_rank_weights=lambda: table)
        folder.rank_weights = SimpleNamespace(exists=lambda: True)
        result = {"rank_weights": {"0": weights.tolist()}}
        records.append(SimpleNamespace(run=SimpleNamespace(folder=folder), result=result))
    analysis = SimpleNamespace(chosen={"awp": SimpleNamespace(finished=records, settings={})})
    shown = weight_figures.trajectories(analysis).figure.axes[1].images[0].get_array()
    assert list(shown.argmax(0)) == sorted([0, 1, 2, 3] * 5) + [0] * 20
    dots = weight_figures.final_weights(analysis).figure.axes[0].lines[0].get_ydata()
    assert sorted(dots) == [0] * 120 + [1] * 40


@pytest.fixture
def mine(scratch_registry):
    @register_pool("mine")
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(torch.zeros(()))  # not of ranks, whatever its name
            self.gain = nn.Parameter(torch.arange(40.0))
            self.dense = nn.Parameter(torch.full((64, 64, 3, 3), 2.0))

    return Mine()


def test_none_of_a_users_parameters_is_left_out(mine):
    history = recorded(mine)
    counts = history.table(since=1).parameter.value_counts().to_dict()
    assert counts == {"gain": 40, "weights": 1, "dense.mean": 1, "dense.std": 1}
    assert list(history.plot().axes[1].lines[0].get_ydata()) == list(range(40))
    task = nn.ModuleDict({"network": nn.Sequential(mine)})
    task.hparams = {"pool": "mine"}
    result = describe_model(task)
    assert (result["rank_weights"], result["pool_parameters"]["0"]["dense.mean"]) == ({}, 2)


def test_a_parameter_that_the_checkpoint_did_not_record_starts_at_its_own_epoch(mine):
    history = recorded(mine)
    del history.history["0"]["gain"]
    history.record(nn.Sequential(mine), 2)
    assert set(history.table().dropna().query("parameter == 'gain'").epoch) == {2}
    assert len(history._wandb_lines()["trajectories/0/gain"].table.data) == 14
