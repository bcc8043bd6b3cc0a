"""A whole run: train, score the chosen checkpoints, and write the folder."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from rankpool.callbacks import WeightTrajectories
from rankpool.errors import InputError
from rankpool.files import write_json, write_text
from rankpool.runs.evaluate import score, write_class_tables
from rankpool.runs.experiment import Experiment
from rankpool.runs.folder import RESULT_FORMAT, RunFolder
from rankpool.runs.plot import plot_trajectories
from rankpool.runs.pretraining import adopt_pretraining
from rankpool.runs.provenance import describe_model, describe_setting
from rankpool.runs.quiet import quiet
from rankpool.runs.recorder import RunRecorder
from rankpool.runs.resume import resumed_experiment, resumed_folder
from rankpool.runs.settings import flatten
from rankpool.runs.signals import stop_at_once_on_sigterm
from rankpool.runs.tracking import log_result, tracked, wandb_run
from rankpool.tasks.checkpoints import read_checkpoint, saved_spec


@dataclass
class FinishedRun:
    folder: RunFolder
    result: dict[str, Any]
    wandb_url: str | None


class Interrupted(SystemExit):
    """Ctrl-C or SIGTERM ended a run, which can be resumed from `folder`."""

    def __init__(self, folder: RunFolder, status: int) -> None:
        super().__init__(status)
        self.folder = folder


def check(args: Sequence[str]) -> Experiment:
    """Refuse arguments that `fit` would refuse, or return their experiment. Trains nothing."""
    with quiet():
        experiment = Experiment(args)
        experiment.prepare()
        experiment.finetune.set_start(experiment.model)
        experiment.create_trainer(logger=False)
        return experiment


def fit(args: Sequence[str], pretrained: Path | None = None) -> FinishedRun | None:
    """Do what `rankpool fit` does. Of several processes, only the first returns the run.

    Args:
        pretrained: For a new run in one process, the `pretrained.ckpt` of a run with the same
            seed and `pretraining_identity`. The run goes on from there.
    """
    with quiet():
        if folder := resumed_folder(args):
            return _Run(resumed_experiment(folder, args), folder, resuming=True).execute()
        experiment = Experiment(args)
        folder = RunFolder.new(experiment.config.run_dir, experiment.config.name)
        return _Run(experiment, folder, resuming=False).execute(pretrained)


class _Run:
    def __init__(self, experiment: Experiment, folder: RunFolder, resuming: bool) -> None:
        self.started = time.perf_counter()
        self.experiment, self.folder, self.resuming = experiment, folder, resuming
        last = folder.checkpoint("last")
        self.start_from = last if resuming and last.exists() else experiment.config.ckpt_path

        # All that can be refused is, before the folder exists.
        experiment.prepare()
        if self.start_from:
            checkpoint = read_checkpoint(self.start_from)
            experiment.model.restore(checkpoint)
            if resuming and saved_spec(checkpoint) != experiment.datamodule.spec:
                raise InputError(
                    f"Cannot resume {folder.path}: the data in {experiment.datamodule.root} is "
                    "not what the run was trained on."
                )
        else:
            experiment.finetune.set_start(experiment.model)
        self.trajectories = WeightTrajectories()
        self.recorder = RunRecorder(folder, experiment.finetune, self.trajectories)
        options = experiment.config.trainer
        self.use_wandb = options.logger in (None, True) and not options.fast_dev_run
        self.trainer: Trainer = experiment.create_trainer(
            [experiment.finetune, self.trajectories, self.recorder],
            default_root_dir=options.default_root_dir or folder.path,
            **({"logger": False} if self.use_wandb else {}),  # its folder is not claimed yet
        )
        if self.trainer.world_size > 1:
            stop_at_once_on_sigterm(self.trainer)

    def execute(self, pretrained: Path | None = None) -> FinishedRun | None:
        trainer, folder, settings = self.trainer, self.folder, self.experiment.settings()
        with ExitStack() as stack:
            if trainer.is_global_zero:
                stack.enter_context(folder.claimed(self.resuming))
                write_text(folder.config, yaml.safe_dump(settings, sort_keys=False))
                folder.result.unlink(missing_ok=True)  # it would describe a shorter run
            if self.use_wandb:
                tracking, name = self.experiment.tracking, self.experiment.run_name
                stack.enter_context(tracked(trainer, folder, tracking, name))
            for logger in trainer.loggers:
                logger.log_hyperparams(flatten(settings))
            if pretrained:
                adopt_pretraining(pretrained, self.experiment.model, folder, trainer)
                self.start_from = folder.checkpoint("last")
            try:
                result = self._train_and_score()
            except MisconfigurationException as error:  # what Lightning finds once it has data
                raise InputError(str(error)) from error
            except (SystemExit, KeyboardInterrupt):  # Lightning would exit with 0 on SIGTERM
                if not trainer.is_global_zero:
                    return None  # for any other status, Lightning would kill the first rank
                raise Interrupted(folder, 143 if trainer.received_sigterm else 130) from None
            if not trainer.is_global_zero:
                return None
            self._write(result)
            run = wandb_run(trainer)
            return FinishedRun(folder, result, run.url if run and not run.offline else None)

    def _train_and_score(self) -> dict[str, Any]:
        experiment, trainer, recorder = self.experiment, self.trainer, self.recorder
        model, data = experiment.model, experiment.datamodule
        # With max_steps, Lightning would take a finished epoch for unfinished and end it twice.
        vars(trainer.fit_loop)["_iteration_based_training"] = lambda: False
        trainer.fit(model, datamodule=data, ckpt_path=self.start_from, weights_only=True)
        if recorder.best is None:
            raise InputError(
                f"Training stopped after {len(recorder.rows)} epoch(s), before there was a "
                f"network to test (finetune.start_epoch is {experiment.finetune.start_epoch})."
            )
        of_last_epoch = describe_model(model)
        result = {"format": RESULT_FORMAT, "name": experiment.config.name, "seed": experiment.seed}
        result |= self._score("best") or {}
        if pretrained := self._score("pretrained"):
            result["pretrained"] = {
                split: {key: value for key, value in scores.items() if key != "confusion_matrix"}
                for split, scores in pretrained.items()
            }
        result |= {"best_epoch": recorder.best["epoch"], "epochs": len(recorder.rows)}
        timing = {
            "seconds": time.perf_counter() - self.started,
            "epoch_seconds": recorder.seconds,
        }
        return result | of_last_epoch | describe_setting(trainer) | {"time": timing}

    def _score(self, name: str) -> dict[str, Any] | None:
        """Validate and test one of the run's checkpoints, which only the first rank can read."""
        path, trainer = self.folder.checkpoint(name), self.trainer
        state = None
        if trainer.is_global_zero and path.exists():
            checkpoint = read_checkpoint(path)
            state = {key: checkpoint[key] for key in ("state_dict", "rankpool")}
        if (state := trainer.strategy.broadcast(state)) is None:
            return None
        self.experiment.model.restore(state)
        return score(trainer, self.experiment, ("val", "test"))

    def _write(self, result: dict[str, Any]) -> None:
        self.recorder.write_tables()
        start_epoch = self.experiment.finetune.start_epoch
        plot_trajectories(self.trajectories.history, start_epoch, self.folder.path)
        log_result(self.trainer, result)
        write_class_tables(result.get("test", {}), self.folder.path)
        write_json(self.folder.result, result)  # last, because it marks the run as finished
