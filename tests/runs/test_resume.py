import errno
import os
import shutil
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
from tests.probes import STOP, Crash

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
    main(["fit", f"--resume={moved}"])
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
    main(["fit", f"--resume={tmp_path / 'run'}"])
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
    main(["fit", f"--resume={tmp_path / 'run'}"])
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_signal_loses_nothing(name, status, unbroken, tmp_path):
    command = ["-m", "rankpool", "fit", f"--run_dir={tmp_path}", *FLAGS]
    done = run_python(*command, env=os.environ | {"STOP_AT": f"2 {name}"})
    assert done.returncode == status
    assert "Traceback" not in done.stderr
    assert name == "SIGKILL" or f"--resume {tmp_path}" in done.stderr
    main(["fit", f"--resume={tmp_path}"])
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
    with monkeypatch.context() as patch:  # there is room for the config alone
        patch.setattr(os, "fsync", Mock(side_effect=[None, full, full]))
        assert "No space left" in refusal(capsys, "fit", f"--resume={tmp_path}")
    assert_same_weights(weights(tmp_path), before)
    main(["fit", f"--resume={tmp_path}"])
    assert_same_run(tmp_path, unbroken)


def test_finished_run_can_be_resumed_and_extended(unbroken, tmp_path):
    fit(tmp_path, *FLAGS, "--trainer.max_epochs=3")
    short = read_result(tmp_path)
    main(["fit", f"--resume={tmp_path}"])
    for key in ("test", "rank_weights", "epochs"):
        assert read_result(tmp_path)[key] == short[key]
    main(["fit", f"--resume={tmp_path}", "--trainer.max_epochs=4"])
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
    assert message in refusal(capsys, "fit", f"--resume={unbroken}", flag)
    assert (unbroken / "result.json").exists()


def test_other_data_is_refused(data_root, tmp_path, capsys):
    root = shutil.copytree(data_root / "cifar-10-batches-py", tmp_path / "cifar-10-batches-py")
    flags = ["--config=cifar10_finetune", "--finetune.start_epoch=0", "--trainer.max_epochs=1"]
    fit(tmp_path / "run", *flags, f"--data.root={tmp_path}")
    shutil.copy(root / "test_batch", root / "data_batch_1")
    assert "not what the run was trained on" in refusal(capsys, "fit", f"--resume={tmp_path}/run")


def test_damaged_checkpoint_is_named(unbroken, tmp_path, capsys):
    last = shutil.copytree(unbroken, tmp_path / "run") / "checkpoints/last.ckpt"
    last.write_bytes(last.read_bytes()[:1000])
    assert f"{last} is damaged" in refusal(capsys, "fit", f"--resume={tmp_path / 'run'}")
