import shutil

import pytest
import torch

from rankpool.config.settings import as_flags
from rankpool.runs.fit import Training
from rankpool.runs.pretraining import pretraining_identity
from rankpool.tasks.checkpoints import read_checkpoint
from tests.helpers import (
    QUICK,
    assert_same_run,
    assert_same_weights,
    fit,
    read_result,
    resolved,
    wandb_records,
    weights,
)
from tests.studies.helpers import study, write_yaml

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.xdist_group("studies")]

ARMS = {
    "max": {"model.pool": "max"},
    "awp": {"model.pool": "awp"},
    "channel": {"model.pool_options.sharing": "channel", "model.pool_options.init": "gaussian"},
    "tied": {"model.pool_options.sharing": "network", "finetune.pool_lr": 0.3},
    "frozen": {"model.pool_options.frozen": True, "finetune.lr": 1e-4},
}
SCHEDULES = {
    "adam": ["--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.5", "--finetune.lr=null"],
    "default rate": ["--finetune.pool_lr=null"],
    "sgd": ["--optimizer=SGD", "--optimizer.momentum=0.9", "--trainer.gradient_clip_val=0.5"],
}


def epochs_trained(folder, arm, seed=0):
    return len(read_result(folder / f"runs/{arm}/seed{seed}")["time"]["epoch_seconds"])


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(
    ("donor", "schedule"), [("max", "adam"), ("channel", "sgd"), ("max", "default rate")]
)
def test_a_run_that_takes_over_a_pretraining_equals_one_that_did_it(tmp_path, donor, schedule):
    file, out = write_yaml(tmp_path / "s.yaml", {"arms": ARMS}), tmp_path / "study"
    for arms in (donor, ",".join(ARMS)):
        study(out, file, f"--pools={arms}", "--seeds=3,", *SCHEDULES[schedule])
    for arm, settings in ARMS.items():
        shared, alone = out / f"runs/{arm}/seed3", tmp_path / arm
        fit(alone, *QUICK, *SCHEDULES[schedule], *as_flags(settings), "--seed_everything=3")
        assert epochs_trained(out, arm, 3) == (4 if arm == donor else 2)
        assert_same_run(shared, alone)
        assert_same_weights(weights(shared, "pretrained"), weights(alone, "pretrained"))
        adopted, own = (read_checkpoint(run, "pretrained") for run in (shared, alone))
        for key in ("hyper_parameters", "rankpool", "lr_schedulers"):
            assert adopted[key] == own[key]


def test_a_later_arm_takes_the_pretraining_of_its_own_seed_if_that_is_still_there(tmp_path):
    study(tmp_path, "--pools=max", "--seeds=2")
    shutil.rmtree(tmp_path / "runs/max/seed0/checkpoints")
    study(tmp_path, "--pools=awp", "--seeds=2")
    assert [epochs_trained(tmp_path, "awp", seed) for seed in (0, 1)] == [4, 2]


def test_a_run_pretrains_for_itself_when_its_donor_fails(tmp_path, monkeypatch):
    execute = Training.execute

    def failing_for_awp(training, pretrained):
        if training.config.flat["model.pool"] == "awp":
            raise MemoryError
        return execute(training, pretrained)

    monkeypatch.setattr(Training, "execute", failing_for_awp)
    with pytest.raises(SystemExit, match=r"1 run.s. failed"):
        study(tmp_path, "--pools=max,awp", "--seeds=1")
    assert epochs_trained(tmp_path, "max") == 4


def test_wandb_gets_the_epochs_that_were_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.studies.helpers.IN_PROCESS", ["--workers=0"])
    study(tmp_path, "--pools=max,awp", "--seeds=1")

    def logged(arm):
        [records] = wandb_records(tmp_path / f"runs/{arm}/seed0")
        rows = [record["history"]["item"] for record in records if record["type"] == "history"]
        return [(row["trainer/global_step"], row["val/loss"]) for row in rows if "val/loss" in row]

    assert epochs_trained(tmp_path, "max") == 2
    steps, losses = zip(*logged("max"), strict=True)
    own_steps, own_losses = zip(*logged("awp"), strict=True)
    assert steps == own_steps
    assert losses[:2] == pytest.approx(own_losses[:2])


def identity(*flags):
    config = resolved(*QUICK, *flags)
    return pretraining_identity(config, Training(config).task)


@pytest.mark.parametrize(
    "flag",
    [
        "--optimizer.lr=0.01",
        "--model.pool_lr=0.01",
        "--finetune.start_epoch=1",
        "--data.noise=0.1",
        "--trainer.precision=bf16-mixed",
        "--model.global_pool=global_awp",
    ],
)
def test_whatever_pretraining_uses_tells_runs_apart(flag):
    assert identity(flag) not in (identity(), None)


def test_awp_that_stands_in_for_an_average_is_not_max_pooling():
    resnet = ["--model.network=resnet18", "--model.network_options=null"]
    resnet.append("--model.network_options.width=4")
    assert identity(*resnet) != identity(*resnet, "--model.pool=max")
    same_end = [*resnet, "--model.global_pool=global_avg"]
    assert identity(*same_end) == identity(*same_end, "--model.pool=max") is not None


@pytest.mark.parametrize(
    "flag",
    ["--finetune.start_epoch=null", "--model.pool=mixed", "--trainer.callbacks+=Timer"],
)
def test_nothing_is_shared_without_a_known_pretraining(flag):
    assert identity(flag) is None
