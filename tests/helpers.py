"""Shortcuts for tests that run the command."""

import csv
import json
import os
import subprocess
import sys

import pytest
import torch

from rankpool.cli import main
from rankpool.config.resolve import resolve
from rankpool.config.settings import read_flags
from rankpool.tasks.checkpoints import read_checkpoint

# A digits run of a fraction of a second: two epochs of pretraining, then two of fine-tuning.
QUICK = [
    "--model.network_options.widths=[4,8]",
    "--trainer.max_epochs=4",
    "--trainer.limit_train_batches=3",
    "--trainer.accelerator=cpu",
    "--finetune.start_epoch=2",
]


def fit(folder, *flags, wandb=False):
    logger = [] if wandb else ["--trainer.logger=false"]
    main(["fit", f"--run_dir={folder}", "--trainer.accelerator=cpu", *logger, *map(str, flags)])
    return read_result(folder)


def resolved(*flags):
    settings, _ = read_flags([str(flag) for flag in flags])
    return resolve(settings.pop("config", None), settings)


def read_result(folder):
    return json.loads((folder / "result.json").read_text())


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def weights(folder, name="last"):
    return read_checkpoint(folder, name)["state_dict"]


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_run(actual, expected):
    for name in ("last", "best"):
        assert_same_weights(weights(actual, name), weights(expected, name))
    for name in ("metrics.csv", "rank_weights.csv"):
        assert (actual / name).read_text() == (expected / name).read_text()
    for key in ("val", "test", "pretrained", "best_epoch", "rank_weights"):
        assert read_result(actual).get(key) == read_result(expected).get(key)


def refusal(capsys, *args):
    """Run a command that must fail, and return its message."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        main([str(arg) for arg in args])
    assert stopped.value.code not in (0, None)
    return capsys.readouterr().err


def run_python(*args, **options):
    command = [sys.executable, *map(str, args)]
    options["env"] = dict(options.get("env", os.environ))
    options["env"].pop("WANDB_SERVICE", None)  # or it would share the test process's W&B
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def wandb_records(folder):
    """What each offline part of a run's W&B log holds, read back by W&B's own reader."""
    parts = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        output = run_python("-m", "wandb", "leet", "inspect", "--json", path, check=True).stdout
        parts.append([json.loads(line) for line in output.splitlines()])
    return parts
