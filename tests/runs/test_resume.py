import errno
import os
import shutil
import signal
from functools import partial
from unittest.mock import Mock

import pytest

from rankpool.cli import main
from tests.helpers import (
    QUICK,
    assert_same_run,
    assert_same_weights,
    fit,
    read_result,
    refusal,
    run_python,
    wandb_records,
    weights,
)
from tests.miniatures import OMNIGLOT_FLAGS
from tests.probes import CODE, STOP, Crash

# Everything with a random stream or a state: dropout, augmentation, Adam and a schedule.
FLAGS = [
    *QUICK,
    *("--model.network_options.hidden=[8]", "--model.network_options.dropout=0.3"),
    *("--data.crop_padding=1", "--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.5"),
    STOP,
]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    fit(folder, *FLAGS)
    return folder


def crash(folder, flags, epoch, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", f"{epoch} crash")
        with pytest.raises(Crash):
            fit(folder, *flags)


@pytest.mark.parametrize("epoch", range(4), ids=["first", "before", "at", "after the switch"])
def test_resumed_run_equals_an_unbroken_one(epoch, unbroken, tmp_path, monkeypatch):
    crash(tmp_path / "run", FLAGS, epoch, monkeypatch)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    main(["fit", *CODE, f"--resume={moved}"])
    assert_same_run(moved, unbroken)


@pytest.mark.parametrize(
    "extra",
    [
        ["--model.pool=stochastic"],
        ["--trainer.max_steps=12"],
        ["--trainer.accumulate_grad_batches=2", "--model.scheduler_interval=step"],
        ["--trainer.check_val_every_n_epoch=2"],
        ["--trainer.val_check_interval=2"],
        ["--data=tests.probes.PlainDigits"],
        ["--trainer.callbacks+=EMAWeightAveraging", "--trainer.callbacks.decay=0.5"],
        ["--trainer.callbacks+=LearningRateFinder", "--trainer.callbacks.num_training_steps=25"],
        ["--trainer.callbacks+=tests.probes.KeepsNumPy"],
        [
            *("--lr_scheduler=lightning.pytorch.cli.ReduceLROnPlateau", "--finetune.lr=null"),
            *("--lr_scheduler.monitor=val/acc", "--lr_scheduler.patience=0"),
            "--lr_scheduler.threshold=0.9",
        ],
    ],
    ids=lambda flags: flags[0],
)
def test_resuming_is_exact_under_other_settings(extra, tmp_path, monkeypatch):
    unfit = "--data." if "--data=" in extra[0] else "gamma" if "Plateau" in extra[0] else None
    flags = [*(flag for flag in FLAGS if not unfit or unfit not in flag), *extra]
    fit(tmp_path / "unbroken", *flags)
    crash(tmp_path / "run", flags, 2, monkeypatch)
    main(["fit", *CODE, f"--resume={tmp_path / 'run'}"])
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("sampler", ["index", "learn2learn"])
def test_few_shot_run_resumes_exactly(sampler, data_root, tmp_path, monkeypatch):
    flags = [
        *("--config=omniglot", f"--data.root={data_root}", *OMNIGLOT_FLAGS, STOP),
        *(f"--data.sampler={sampler}", "--model.network_options.width=8"),
        *("--trainer.max_epochs=3", "--finetune.start_epoch=1"),
    ]
    fit(tmp_path / "unbroken", *flags)
    crash(tmp_path / "run", flags, 1, monkeypatch)
    main(["fit", *CODE, f"--resume={tmp_path / 'run'}"])
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_signal_loses_nothing(name, status, unbroken, tmp_path):
    command = ["-m", "rankpool", "fit", f"--run_dir={tmp_path}", *FLAGS]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    done = run_python(*command, env=os.environ | {"STOP_AT": f"2 {name}"}, preexec_fn=heed)
    assert done.returncode == status
    assert "Traceback" not in done.stderr
    assert name == "SIGKILL" or f"--resume {tmp_path} --plugins tests.probes\n" in done.stderr
    main(["fit", *CODE, f"--resume={tmp_path}"])
    assert_same_run(tmp_path, unbroken)
    if name == "SIGTERM":
        records = [record for part in wandb_records(tmp_path) for record in part]
        assert len({record["run"]["run_id"] for record in records if record["type"] == "run"}) == 1
        history = [record["history"]["item"] for record in records if record["type"] == "history"]
        assert [row["epoch"] for row in history if "train/loss" in row] == [0, 1, 2, 3]
        steps = [row["_step"] for row in history]
        assert steps == sorted(set(steps))


def test_full_disk_keeps_the_last_good_checkpoint(unbroken, tmp_path, monkeypatch, capsys):
    crash(tmp_path, FLAGS, 3, monkeypatch)
    before = weights(tmp_path)
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with monkeypatch.context() as patch:  # there is room for the config and the identity alone
        patch.setattr(os, "fsync", Mock(side_effect=[None, None, full, full]))
        assert "No space left" in refusal(capsys, "fit", *CODE, f"--resume={tmp_path}")
    assert_same_weights(weights(tmp_path), before)
    main(["fit", *CODE, f"--resume={tmp_path}"])
    assert_same_run(tmp_path, unbroken)


def test_finished_run_can_be_resumed_and_extended(unbroken, tmp_path):
    fit(tmp_path, *FLAGS, "--trainer.max_epochs=3")
    short = read_result(tmp_path)
    main(["fit", *CODE, f"--resume={tmp_path}"])
    for key in ("test", "rank_weights", "epochs"):
        assert read_result(tmp_path)[key] == short[key]
    main(["fit", *CODE, f"--resume={tmp_path}", "--trainer.max_epochs=4"])
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--optimizer.lr=0.5", "optimizer.lr is 0.002 in the run and 0.5 now"),
        ("--model.pool=avg", "model.pool is awp in the run and avg now"),
        ("--trainer.devices=2", "trainer.devices is 1 in the run and 2 now"),
        ("--trainer.max_epochs=3", "max_epochs is 3, but 4 epochs are done"),
        ("--run_dir=elsewhere", "another folder"),
    ],
)
def test_conflicting_flag_is_refused(flag, message, unbroken, capsys):
    assert message in refusal(capsys, "fit", *CODE, f"--resume={unbroken}", flag)
    assert (unbroken / "result.json").exists()


def test_other_data_is_refused(data_root, tmp_path, capsys):
    root = shutil.copytree(data_root / "cifar-10-batches-py", tmp_path / "cifar-10-batches-py")
    flags = ["--config=cifar10_finetune", "--finetune.start_epoch=0", "--trainer.max_epochs=1"]
    fit(tmp_path / "run", *flags, f"--data.root={tmp_path}")
    shutil.copy(root / "test_batch", root / "data_batch_1")
    assert "training images or labels have changed" in refusal(
        capsys, "fit", f"--resume={tmp_path}/run"
    )


def test_damaged_checkpoint_is_named(unbroken, tmp_path, capsys):
    last = shutil.copytree(unbroken, tmp_path / "run") / "checkpoints/last.ckpt"
    last.write_bytes(last.read_bytes()[:1000])
    assert f"{last} is damaged" in refusal(capsys, "fit", *CODE, f"--resume={tmp_path / 'run'}")


@pytest.mark.parametrize("damage", ["best", "cut best", "last"])
def test_a_finished_run_without_its_checkpoint_keeps_its_result(damage, unbroken, tmp_path, capsys):
    run = shutil.copytree(unbroken, tmp_path / "run")
    path = run / f"checkpoints/{damage.split()[-1]}.ckpt"
    os.truncate(path, 1000) if "cut" in damage else path.unlink()
    assert str(path) in refusal(capsys, "fit", *CODE, f"--resume={run}", "--trainer.max_epochs=5")
    assert read_result(run) == read_result(unbroken)


def test_a_result_stays_until_a_longer_run_has_its_own(unbroken, tmp_path, monkeypatch):
    run = shutil.copytree(unbroken, tmp_path / "run")
    (run / "checkpoints/pretrained.ckpt").unlink()
    longer = ["fit", *CODE, f"--resume={run}", "--trainer.max_epochs=5"]
    monkeypatch.setenv("STOP_AT", "4 crash")
    with pytest.raises(Crash):
        main(longer)
    assert read_result(run) == read_result(unbroken)
    monkeypatch.delenv("STOP_AT")
    main(longer)
    assert read_result(run)["epochs"] == 5
    assert read_result(run)["pretrained"] == read_result(unbroken)["pretrained"]


def test_the_scores_are_written_before_any_chart(tmp_path, monkeypatch):
    monkeypatch.setattr("rankpool.runs.fit.WeightTrajectories.plot", Mock(side_effect=Crash))
    with pytest.raises(Crash):
        fit(tmp_path, *QUICK)
    assert read_result(tmp_path)["test"]["count"] == 359


def test_a_run_that_failed_before_its_first_epoch_leaves_its_folder_usable(tmp_path, monkeypatch):
    crash(tmp_path, FLAGS, 0, monkeypatch)
    assert fit(tmp_path, *QUICK, "--model.pool=avg")["pool"] == "avg"


@pytest.mark.parametrize("named", [True, False])
def test_a_requeued_job_continues_its_run(named, unbroken, tmp_path, monkeypatch):
    slurm = {"NTASKS": 1, "JOB_NAME": "job", "JOB_ID": 7, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "lightning.pytorch.trainer.connectors.signal_connector.call",
        scontrol := Mock(return_value=0),
    )
    command = ["fit", *FLAGS, "--trainer.logger=false", *["--run_dir=runs/digits/a"] * named]

    def requeue(self, trainer, *_):
        if trainer.current_epoch == 3:
            signal.raise_signal(signal.SIGUSR1)
            raise Crash

    with monkeypatch.context() as patch:
        patch.setattr("tests.probes.Stop.on_train_batch_end", requeue)
        with pytest.raises(Crash):
            main(command)
    scontrol.assert_called_once_with(["scontrol", "requeue", "7"])
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    main(command)
    (run,) = tmp_path.glob("runs/digits/*")
    assert_same_run(run, unbroken)
