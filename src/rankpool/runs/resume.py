"""Making a resumed run the same run."""

import os
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from rankpool.config.resolve import resolve
from rankpool.config.settings import FREE_SETTINGS, Config, Settings, as_list
from rankpool.data import ImageData
from rankpool.errors import InputError
from rankpool.identity import Identity, edited_code
from rankpool.run_folder import RunFolder
from rankpool.runs.recorder import RunRecorder
from rankpool.runs.trust import saved_config
from rankpool.seeding import derive_seed
from rankpool.tasks.checkpoints import read_checkpoint
from rankpool.tasks.optimizers import follows_trainer


def resumed_config(folder: RunFolder, configs: Any, settings: Settings) -> Config:
    """The run's own config, with those settings that do not conflict with it."""
    before = saved_config(folder, settings).flat
    config = resolve([folder.config, *as_list(configs)], settings)
    after = config.flat
    conflicts = [
        f"{key} is {before.get(key)} in the run and {after.get(key)} now"
        for key in before | after
        if before.get(key) != after.get(key) and not key.startswith(FREE_SETTINGS)
    ]
    if config.run_dir and RunFolder.new(config.run_dir, "").path.resolve() != folder.path.resolve():
        conflicts.append(f"--run_dir {config.run_dir} is another folder")
    if config.ckpt_path:
        conflicts.append("--ckpt_path starts a new run")
    limit, done = after["trainer.max_epochs"], folder.epochs_done()
    if limit != before["trainer.max_epochs"] and 0 <= (limit or done) < done:
        conflicts.append(f"trainer.max_epochs is {limit}, but {done} epochs are done")
    elif limit != before["trainer.max_epochs"] and follows_trainer(config.lr_scheduler):
        conflicts.append(f"its rates were scheduled for {before['trainer.max_epochs']} epochs")
    if conflicts:
        raise InputError(f"Cannot resume {folder.path}: {'; '.join(conflicts)}.")
    return config


def require_same_run(folder: RunFolder, now: Identity, accept_code: bool) -> None:
    """Refuse to continue with other data or code, or without the weights that scored best."""
    conflicts, last = [], folder.checkpoint("last")
    if last.exists():
        if earlier := Identity.read(folder.identity):
            conflicts += earlier.changes(now)
            latest = Identity({}, {}, {name: own[-1:] for name, own in earlier.code.items()})
            if not accept_code and (edited := edited_code([latest, now])):
                conflicts.append(
                    f"the code of {', '.join(edited)} has changed, which --accept_code allows"
                )
        else:
            print(f"{folder.path} has no fingerprints, so its labels and code cannot be checked.")
        if read_checkpoint(last)["callbacks"][RunRecorder.__name__]["best"]:
            try:
                read_checkpoint(folder.path)
            except InputError as error:
                conflicts.append(f"{error}. --ckpt_path {last} goes on in a new folder")
    elif folder.result.exists():
        conflicts.append(f"it has finished, and there is no {last}")
    if conflicts:
        raise InputError(f"Cannot resume {folder.path}: {'; '.join(conflicts)}.")


def requeued_run(config: Config) -> RunFolder | None:
    """The run that this Slurm job began with this config, before it was requeued or preempted."""
    if os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return None
    places = (
        [Path(config.run_dir).expanduser()]
        if config.run_dir
        else Path("runs", config.name).glob("*")
    )
    folders = (RunFolder(place) for place in sorted(places))
    return next(
        (f for f in folders if f.job.exists() and f.job.read_text() == job_mark(config)), None
    )


def job_mark(config: Config) -> str:
    return f"{os.environ.get('SLURM_JOB_ID')} {config.as_saved()}"


class ExactResume(Callback):
    """Makes each epoch's steps the same, whether or not the run was stopped before it."""

    def __init__(self, seed: int, recorder: RunRecorder) -> None:
        self.seed, self.recorder = seed, recorder

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # With max_steps, Lightning would take the restored epoch for unfinished and end it twice.
        self._max_steps, trainer.fit_loop.epoch_loop.max_steps = trainer.max_steps, -1
        self._first_epoch = len(self.recorder.rows)
        self._reseed(trainer, self._first_epoch)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.fit_loop.epoch_loop.max_steps = self._max_steps
        # Lightning steps on a plateau after the epoch's checkpoint, which then lacks that step.
        for config in trainer.lr_scheduler_configs:
            scheduler: Any = config.scheduler
            due = self._first_epoch // config.frequency
            if (
                config.reduce_on_plateau
                and config.interval == "epoch"
                and scheduler.last_epoch < due
            ):
                scheduler.step(np.float32(self.recorder.rows[-1][str(config.monitor)]))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning has already begun a first epoch's DataLoader, with the draws that it needs.
        is_ours = isinstance(trainer.datamodule, ImageData)  # type: ignore[attr-defined]
        if is_ours or trainer.current_epoch > self._first_epoch:
            self._reseed(trainer, trainer.current_epoch)

    def _reseed(self, trainer: Trainer, epoch: int) -> None:
        """Dropout, random pools and users' code then need no saved state."""
        seed = derive_seed(self.seed, "epoch", epoch, trainer.global_rank)
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
