"""Lightning's Trainer, with what a run adds to it."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, Checkpoint, ProgressBar
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment

from rankpool.classes import arguments_for
from rankpool.config.settings import as_list
from rankpool.devices import best_device, cuda_fault
from rankpool.errors import InputError, blaming_settings
from rankpool.runs.trainer.checkpoint_io import REQUEUE_FILES, SafeCheckpointIO
from rankpool.runs.trainer.progress import EpochProgress
from rankpool.runs.trainer.signals import StopAtOnce
from rankpool.runs.trainer.sync_norm import CPUSyncBatchNorm


def default_precision(on_gpu: bool) -> str:
    return "bf16-mixed" if on_gpu and torch.cuda.is_bf16_supported(False) else "32-true"


def create_trainer(settings: dict[str, Any], *own_callbacks: Any) -> Trainer:
    """From a config's `trainer` section."""
    options = arguments_for(Trainer, settings)
    callbacks = options["callbacks"] = [*as_list(options.get("callbacks")), *own_callbacks]
    options["enable_checkpointing"] = any(isinstance(c, Checkpoint) for c in callbacks)
    plugins = options["plugins"] = as_list(options.get("plugins"))
    if any(isinstance(callback, BatchSizeFinder) for callback in callbacks):
        raise InputError(
            "BatchSizeFinder would train with a batch size that the run's config does not record. "
            "Use it in a Trainer of your own, and give its choice as data.batch_size."
        )
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    callbacks += [EpochProgress()] * (settings["enable_progress_bar"] is not False and not has_bar)
    callbacks.append(StopAtOnce())
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(SafeCheckpointIO())
    accelerator = options.setdefault("accelerator", "auto")
    if accelerator == "auto":
        accelerator = options["accelerator"] = best_device()
    if accelerator in ("gpu", "cuda") and cuda_fault():
        raise InputError(f"The GPU is unusable. {cuda_fault()}.")
    if accelerator in ("gpu", "cuda") and torch.cuda.is_available():
        options.setdefault("precision", default_precision(on_gpu=True))
        options.setdefault("benchmark", not settings["deterministic"])
    elif settings["sync_batchnorm"]:
        plugins.append(CPUSyncBatchNorm())
    with blaming_settings("Cannot build the trainer"):
        trainer = Trainer(**options)
    if getattr(trainer.strategy, "_start_method", "popen") != "popen":
        raise InputError(
            "A strategy that spawns or forks does not return its workers' state. "
            "Use --trainer.strategy=ddp."
        )
    # Under Slurm, Lightning would load such a file in place of the weights that it is given.
    for path in (
        Path(trainer.default_root_dir).glob(REQUEUE_FILES) if SLURMEnvironment.detect() else ()
    ):
        raise InputError(f"Lightning would use the weights in {path}. Move that file away.")
    return trainer
