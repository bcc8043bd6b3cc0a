"""Checking that a resumed run is still the same run."""

import argparse
from collections.abc import Sequence

from rankpool.errors import InputError
from rankpool.runs.experiment import Experiment
from rankpool.runs.folder import RunFolder
from rankpool.runs.settings import FREE_SETTINGS, flatten
from rankpool.tasks.checkpoints import read_checkpoint


def resumed_folder(args: Sequence[str]) -> RunFolder | None:
    parser = argparse.ArgumentParser("rankpool fit", add_help=False, allow_abbrev=False)
    parser.add_argument("--resume")
    path = parser.parse_known_args(args)[0].resume
    return None if path is None else RunFolder.existing(path)


def resumed_experiment(folder: RunFolder, args: Sequence[str]) -> Experiment:
    """The run's own experiment, with those flags that do not conflict with it."""
    own = [f"--config={folder.config}"]
    saved, experiment = Experiment(own), Experiment([*own, *args])
    before, after = flatten(saved.settings()), flatten(experiment.settings())
    conflicts = [
        f"{key} is {before.get(key)} in the run and {after.get(key)} now"
        for key in before | after
        if before.get(key) != after.get(key) and not key.startswith(FREE_SETTINGS)
    ]
    config = experiment.config
    if config.run_dir and RunFolder.new(config.run_dir, "").path.resolve() != folder.path.resolve():
        conflicts.append(f"--run_dir {config.run_dir} is another folder")
    if config.ckpt_path:
        conflicts.append("--ckpt_path starts a new run")
    if folder.checkpoint("last").exists():
        finished = read_checkpoint(folder.checkpoint("last"))["epoch"] + 1
        if 0 <= (config.trainer.max_epochs or finished) < finished:
            limit = config.trainer.max_epochs
            conflicts.append(f"trainer.max_epochs is {limit}, but {finished} epochs are done")
    if conflicts:
        raise InputError(f"Cannot resume {folder.path}: {'; '.join(conflicts)}.")
    return experiment
