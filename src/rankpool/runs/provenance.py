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

from rankpool import __version__
from rankpool.devices import device_name
from rankpool.ops import default_backend
from rankpool.plotting import positions
from rankpool.pooling.learned import learned_values, named_pools, rank_weights
from rankpool.tasks import Task
from rankpool.tasks.optimizers import group_rates

_PACKAGES = ("torch", "lightning", "torchmetrics", "numba", "numpy", "wandb")


def rank_position(weights: Any) -> float:
    """A layer's position from max to min pooling: the mean of its channels'."""
    return float(positions(weights).mean())


def describe_model(task: Task) -> dict[str, Any]:
    weights, others = {}, {}
    for name, pool in named_pools(task.network).items():
        values = {key: value.tolist() for key, value in learned_values(pool).items()}
        if rank_weights(pool) is not None:
            weights[name] = values.pop("weights")
        if values:
            others[name] = values
    return {
        "pool": task.hparams["pool"],
        "parameters": sum(parameter.numel() for parameter in task.parameters()),
        "rank_weights": weights,
        "rank_positions": {name: rank_position(own) for name, own in weights.items()},
        "pool_parameters": others,
    }


def pooling_rate(task: Task, trainer: Trainer) -> float | None:
    """The pooling's own rate. It has none without parameters, or if another setting decides it."""
    groups = [group for group in task.parameter_groups() if group["params"]]
    return group_rates(groups, trainer, task.optimization[1]).get("pool")


def describe_setting(trainer: Trainer) -> dict[str, Any]:
    device = trainer.strategy.root_device
    hardware = {
        "device": device_name(device),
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
