"""The parts of `result.json` that describe the trained pooling and the machine."""

import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from rankpool import __version__
from rankpool.ops import default_backend
from rankpool.pooling import learned_values, named_pools
from rankpool.tasks import Task

_PACKAGES = ("torch", "lightning", "torchmetrics", "numba", "numpy", "wandb")


def rank_position(weights: Tensor) -> float:
    """The mean rank that weights select, scaled so that max is 0, average is 1 and min is 2."""
    places = torch.linspace(0, 2, weights.shape[-1], dtype=torch.float64)
    return float((weights.double() @ places / weights.sum(-1)).mean())


def describe_model(task: Task) -> dict[str, Any]:
    values = {name: learned_values(pool) for name, pool in named_pools(task.network).items()}
    weights = {name: own.pop("weights").cpu() for name, own in values.items() if "weights" in own}
    return {
        "pool": task.hparams["pool"],
        "parameters": sum(parameter.numel() for parameter in task.parameters()),
        "rank_weights": {name: value.tolist() for name, value in weights.items()},
        "rank_positions": {name: rank_position(value) for name, value in weights.items()},
        "pool_parameters": {
            name: {key: value.tolist() for key, value in own.items()}
            for name, own in values.items()
            if own
        },
    }


def describe_setting(trainer: Trainer) -> dict[str, Any]:
    device = trainer.strategy.root_device
    hardware = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "devices": trainer.world_size,
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
        "threads": torch.get_num_threads(),
    }
    return {
        "backend": default_backend(device),
        "precision": trainer.precision,
        "versions": {"python": platform.python_version(), "rankpool": __version__}
        | {package: version(package) for package in _PACKAGES},
        "git_commit": _git_commit(),
        "hardware": hardware,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def _git_commit() -> str | None:
    """The commit of the checkout that this code runs from, with `-dirty` if it has changes."""
    checkout = Path(__file__).resolve().parents[3]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.strip()
