"""Weights & Biases: online when the user is logged in, otherwise offline, never a prompt."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import wandb
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger

from rankpool.config.settings import Config
from rankpool.errors import InputError
from rankpool.run_folder import RunFolder

# W&B's confusion chart has a row for every pair of classes.
MOST_CHARTED_CLASSES = 100


def uses_wandb(config: Config) -> bool:
    return config.trainer["logger"] in (None, True) and not config.trainer["fast_dev_run"]


def wandb_run(trainer: Trainer) -> wandb.Run | None:
    """The trainer's W&B run, on the one rank that has it."""
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger) and trainer.is_global_zero:
            return logger.experiment
    return None


def _mode() -> Any:
    # Reading the settings first, since `login` warns when the user has chosen to be offline.
    mode = wandb.setup().settings.mode
    if mode == "online" and not wandb.login(prompt=False, verify=False):
        return "offline"
    return mode


@contextmanager
def tracked(
    trainer: Trainer, folder: RunFolder, config: Config, suffix: str = ""
) -> Iterator[None]:
    """Give the trainer a `WandbLogger` that writes into the run folder, and end its run after."""
    if not (uses_wandb(config) and trainer.is_global_zero):
        if uses_wandb(config):
            trainer.logger = WandbLogger()  # inert, but every rank must take the same branches
        yield
        return
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    place: Any = {
        "name": config.run_name + suffix,
        "project": os.getenv("WANDB_PROJECT", "rankpool"),
    }
    try:
        mode = _mode()
        trainer.logger = logger = WandbLogger(
            **place | {key: value for key, value in config.wandb.items() if value},
            save_dir=folder.path,
            id=folder.wandb_id(preferred=os.environ.get("WANDB_RUN_ID")),  # a sweep agent's
            mode=mode,
            resume="allow" if mode == "online" else None,
            settings=wandb.Settings(console="off"),
        )
        run = logger.experiment
    except wandb.Error as error:
        raise InputError(
            f"W&B did not start: {error} WANDB_MODE=offline does without it."
        ) from None
    exit_code = 1
    try:
        yield
        exit_code = 0
        if not run.offline:
            print(f"W&B: {run.url}")
    finally:
        run.finish(exit_code)


def log_result(trainer: Trainer, result: dict[str, Any]) -> None:
    """Log the final scores. `best/val_acc` is the one for a sweep to optimise."""
    scores = {
        "best/val_": result.get("val", {}),
        "test/": result.get("test", {}),
        "pretrained/val_": result.get("pretrained", {}).get("val", {}),
        "pretrained/test_": result.get("pretrained", {}).get("test", {}),
    }
    metrics = {
        prefix + key.replace("accuracy", "acc"): value
        for prefix, figures in scores.items()
        for key, value in figures.items()
        if isinstance(value, float)
    }
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=trainer.global_step)
        logger.save()
    if (run := wandb_run(trainer)) and "confusion_matrix" in result.get("test", {}):
        run.log(_class_charts(result["test"]))


def _class_charts(scores: dict[str, Any]) -> dict[str, Any]:
    classes = list(scores["class_accuracy"])
    rows = [list(item) for item in scores["class_accuracy"].items()]
    table = wandb.Table(columns=["class", "accuracy"], data=rows)
    charts = {"test/class_accuracy": wandb.plot.bar(table, "class", "accuracy", "Test accuracy")}
    if len(classes) <= MOST_CHARTED_CLASSES:
        cells = np.repeat(np.arange(len(classes) ** 2), np.ravel(scores["confusion_matrix"]))
        truths, predictions = (part.tolist() for part in np.divmod(cells, len(classes)))
        charts["test/confusion_matrix"] = wandb.plot.confusion_matrix(
            y_true=truths, preds=predictions, class_names=classes
        )
    return charts
