"""A whole run: train, score the chosen checkpoints, and write the folder."""

import os
import shlex
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.utilities.exceptions import SIGTERMException

from rankpool.callbacks import PretrainThenFinetune, WeightTrajectories
from rankpool.config.saved import config_text
from rankpool.config.settings import Config, fine_tunes
from rankpool.data import ImageData
from rankpool.errors import InputError, blaming_settings
from rankpool.files import write_bytes, write_json, write_text
from rankpool.identity import Identity
from rankpool.run_folder import RESULT_FORMAT, RunFolder
from rankpool.runs.building import create_data, create_task, restore_data, restore_task
from rankpool.runs.evaluate import score, without_tables, write_class_tables
from rankpool.runs.identify import identify
from rankpool.runs.pretraining import adopt_pretraining
from rankpool.runs.provenance import describe_model, describe_setting, pooling_rate
from rankpool.runs.recorder import RunRecorder
from rankpool.runs.resume import ExactResume, job_mark, require_same_run
from rankpool.runs.tracking import log_result, tracked, uses_wandb
from rankpool.runs.trainer import create_trainer
from rankpool.runs.trust import named_code
from rankpool.tasks.checkpoints import read_checkpoint, saved_spec
from rankpool.tasks.optimizers import create_optimization


class Training:
    """A run, built in the one order there is. What can be refused is, and nothing is written.

    Args:
        resumed: The folder of a run to continue.
        accept_code: Continue it although its code has been edited.
    """

    def __init__(
        self, config: Config, resumed: RunFolder | None = None, accept_code: bool = False
    ) -> None:
        self.started, self.config, self.resuming = time.perf_counter(), config, bool(resumed)
        self.folder = resumed or RunFolder.new(config.run_dir, config.name)
        last = self.folder.checkpoint("last")
        self.start_from = last if resumed and last.exists() else config.ckpt_path
        self.task, self.data = create_task(config), create_data(config)
        self.finetune, self.trajectories = _schedule(config), WeightTrajectories()
        self.recorder = RunRecorder(
            self.folder, self.finetune, self.trajectories, self.task.hparams["select_by"]
        )
        self._create_trainer()
        checkpoint = read_checkpoint(self.start_from) if self.start_from else None
        if checkpoint and isinstance(self.data, ImageData):  # it decides how files are read
            restore_data(self.data, checkpoint)
        self.task.build_for(self.data, self.data.train_dataloader)
        self._check_steps()
        self.identity = identify(config, self.task, self.data)
        if resumed:
            require_same_run(resumed, self.identity, accept_code)
        if checkpoint is None:
            self.finetune.set_start(self.task)
            return
        self.task.restore(checkpoint)
        if resumed and saved_spec(checkpoint) != self.task.spec:
            raise InputError(
                f"Cannot resume {resumed.path}: its data is not what the run was trained on."
            )

    def _create_trainer(self) -> None:
        options = dict(self.config.trainer)
        keeps_none = options["enable_checkpointing"] is False or options["barebones"]
        if keeps_none or options["model_registry"]:
            raise InputError(
                "A run tests the checkpoints that it keeps in its folder, so it cannot take "
                "enable_checkpointing=false, barebones or model_registry."
            )
        # Apart, so that the files of Lightning's callbacks cannot replace ours.
        options["default_root_dir"] = options["default_root_dir"] or self.folder.lightning
        options["logger"] = not uses_wandb(self.config) and options["logger"]  # no folder yet
        exact = ExactResume(self.config.seed_everything, self.recorder)
        self.trainer = create_trainer(
            options, exact, self.finetune, self.trajectories, self.recorder
        )

    def _check_steps(self) -> None:
        trainer, task = self.trainer, self.task
        self.finetune.check_schedule(trainer)
        create_optimization(task.parameter_groups(), trainer, *task.optimization)
        interval = self.config.trainer["val_check_interval"]
        within_epoch = isinstance(interval, int) and trainer.check_val_every_n_epoch
        if within_epoch and isinstance(self.data, ImageData):
            steps = len(self.data.loader("train"))
            if interval > steps:
                raise InputError(
                    f"trainer.val_check_interval is {interval}, but an epoch has {steps} steps"
                )

    def execute(self, pretrained: Path | None = None) -> RunFolder | None:
        """Of several processes, only the first returns the folder.

        Args:
            pretrained: For a new run in one process, the `pretrained.ckpt` of a run with the same
                seed and `pretraining_identity`. The run goes on from there.
        """
        trainer, folder = self.trainer, self.folder
        with ExitStack() as stack:
            if trainer.is_global_zero:
                stack.enter_context(folder.claimed(self.resuming))
                self._write_start()
            stack.enter_context(tracked(trainer, folder, self.config))
            for logger in trainer.loggers if trainer.enable_autolog_hparams else ():
                logger.log_hyperparams(self.config.flat)
            if pretrained:
                adopt_pretraining(pretrained, self.task, folder, trainer)
                self.start_from = folder.checkpoint("last")
            try:
                result = self._train_and_score()
            except (SystemExit, KeyboardInterrupt) as stop:  # Lightning exits with 0 or 1
                if not trainer.is_global_zero:
                    return None  # for any other status, Lightning would kill the first rank
                print(f"Stopped. To continue: {self._resume_command()}", file=sys.stderr)
                if isinstance(stop, SIGTERMException):
                    raise SystemExit(143) from None
                raise KeyboardInterrupt from None
            if not trainer.is_global_zero:
                return None
            self._write(result)
            return folder

    def _write_start(self) -> None:
        folder, finetune = self.folder, self.finetune
        write_text(folder.config, config_text(self.config.as_saved()))
        if not folder.has_trained:
            self.identity.write(folder.identity)
        elif earlier := Identity.read(folder.identity):  # none can vouch for a format-1 run
            self.identity.after(earlier).write(folder.identity)
        if "SLURM_JOB_ID" in os.environ:
            write_text(folder.job, job_mark(self.config))
        if finetune.weights_from and finetune.start_epoch == 0 and not self.start_from:
            source = RunFolder.checkpoint_at(finetune.weights_from)
            write_bytes(folder.checkpoint("pretrained"), source.read_bytes())

    def _resume_command(self) -> str:
        code = named_code(self.config.as_saved())
        plugins = ["--plugins", *code] if code else []
        return shlex.join(["rankpool", "fit", "--resume", str(self.folder.path), *plugins])

    def _train_and_score(self) -> dict[str, Any]:
        trainer: Any = self.trainer
        if self.start_from:  # the optimizer has its rate, and a new search would forget the run
            trainer.callbacks = [
                c for c in trainer.callbacks if not isinstance(c, LearningRateFinder)
            ]
        with blaming_settings("Lightning cannot go on"):
            trainer.fit(
                self.task, datamodule=self.data, ckpt_path=self.start_from, weights_only=True
            )
        if self.recorder.best is None:
            raise InputError(
                f"Training stopped after {len(self.recorder.rows)} epoch(s), before there was a "
                f"network to test (finetune.start_epoch is {self.finetune.start_epoch})."
            )
        of_last_epoch, config = describe_model(self.task), self.config
        result: Any = {"format": RESULT_FORMAT, "name": config.name, "seed": config.seed_everything}
        result |= self._score("best")
        if self.resuming and self.folder.result.exists():  # in case that checkpoint is gone
            result |= {k: v for k, v in self.folder.read_result().items() if k == "pretrained"}
        with suppress(InputError):  # there is none, or it is from a network that we cannot build
            result["pretrained"] = without_tables(self._score("pretrained"))
        result |= {"best_epoch": self.recorder.best["epoch"], "epochs": len(self.recorder.rows)}
        result["pool_lr"] = pooling_rate(self.task, trainer)
        timing = {
            "seconds": time.perf_counter() - self.started,
            "epoch_seconds": self.recorder.seconds,
        }
        return result | of_last_epoch | describe_setting(trainer) | {"time": timing}

    def _score(self, name: str) -> dict[str, Any]:
        """Validate and test one of the run's checkpoints, which only the first rank can read."""
        path, state, task = self.folder.checkpoint(name), None, self.task
        if self.trainer.is_global_zero and path.exists():
            saved = read_checkpoint(path, own=name in self.recorder.written)
            state = {
                key: saved[key]
                for key in saved.keys() & {"state_dict", "rankpool", "hyper_parameters"}
            }
        if (state := self.trainer.strategy.broadcast(state)) is None:
            raise InputError(f"There is no checkpoint at {path}")
        if name == "pretrained" and self.finetune.weights_from:
            task = restore_task(self.config, state)
        else:
            task.restore(state)
        return score(self.trainer, task, self.data, ("val", "test"))

    def _write(self, result: dict[str, Any]) -> None:
        """The scores come before any chart or upload."""
        self.recorder.write_tables()
        write_class_tables(result.get("test", {}), self.folder)
        write_json(self.folder.result, without_tables(result))  # this marks the run as finished
        if self.trajectories.history:
            self.trajectories.plot(self.folder.picture)
        log_result(self.trainer, result)


def _schedule(config: Config) -> PretrainThenFinetune:
    settings = dict(config.finetune)
    if not fine_tunes(config.flat):
        settings |= {"lr": None, "pool_lr": None}  # held in reserve
    elif config.trainer["fast_dev_run"]:
        settings["start_epoch"] = 0
    return PretrainThenFinetune(**settings)
