"""Weights & Biases: online when the user is logged in, otherwise offline, never a prompt.

Whatever W&B or its server does, a run goes on to its result.
"""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import wandb
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from wandb.plot import CustomChart

from rankpool.config.settings import Config
from rankpool.errors import InputError
from rankpool.run_folder import RunFolder

# W&B's confusion chart has a row for every pair of classes.
MOST_CHARTED_CLASSES = 100
# W&B's own defaults are 90 seconds, and for ever.
WAIT_SECONDS = {"init_timeout": 8.0, "finish_timeout": 20.0}

_reported: set[str] = set()
_server_failed = False


def uses_wandb(config: Config) -> bool:
    return config.trainer["logger"] in (None, True) and not config.trainer["fast_dev_run"]


def wandb_run(trainer: Trainer) -> wandb.Run | None:
    """The trainer's W&B run, on the one rank that has it."""
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger) and trainer.is_global_zero:
            return logger.experiment
    return None


def _report_once(cause: str, outcome: str) -> None:
    if outcome not in _reported:
        _reported.add(outcome)
        print(cause, outcome, file=sys.stderr, flush=True)


@contextmanager
def _forgiven() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _report_once(f"W&B failed with {error!r}.", "Its log is incomplete, and the run goes on.")


class _ForgivingRun(wandb.Run):
    """The calls that training makes, through Lightning or a callback, cannot end it."""

    @property
    def step(self) -> int:
        with _forgiven():
            return super().step
        return 0

    def log(self, data: dict[str, Any], *args: Any, **options: Any) -> None:
        with _forgiven():
            for key, chart in data.items():
                # W&B makes an artifact of a table that is not yet a file of the run, and records
                # its absolute path, which a sync from another machine would not find.
                if isinstance(chart, CustomChart) and not chart.table.is_bound():
                    chart.set_key(key)
                    chart.table.bind_to_run(self, chart.spec.table_key, self.step)
            super().log(data, *args, **options)


class _ForgivingLogger(WandbLogger):
    def log_hyperparams(self, params: Any) -> None:
        with _forgiven():
            super().log_hyperparams(params)


def _start(mode: str | None, **place: Any) -> WandbLogger:
    """Without a mode, the user's: theirs by choice, or online if they are logged in."""
    chosen = wandb.setup().settings
    if mode is None:
        mode = chosen.mode  # read first, since `login` warns one who has chosen to be offline
        if mode == "online" and (_server_failed or not wandb.login(prompt=False, verify=False)):
            mode = "offline"
    waits: Any = {
        name: getattr(chosen, name) if f"WANDB_{name.upper()}" in os.environ else seconds
        for name, seconds in WAIT_SECONDS.items()
    }
    settings = wandb.Settings(console="off", finish_timeout_raises=True, **waits)
    # Offline too: without `resume`, syncing a later part writes over the history of the first.
    logger = _ForgivingLogger(**place, mode=mode, resume="allow", settings=settings)
    if not logger.experiment.disabled:  # that has a class of its own, which does nothing
        logger.experiment.__class__ = _ForgivingRun  # `wandb.init` takes no class
    return logger


def _give_up_on_server(trouble: str) -> None:
    """Otherwise each later run of a study would wait for it again."""
    global _server_failed
    _server_failed = True
    _report_once(trouble, "Runs go on offline; `wandb sync RUN/wandb` uploads them later.")


def _stop_service() -> None:
    """W&B's helper process holds on to the id of a failed run. The next run starts another."""
    with suppress(Exception, SystemExit):  # it passes on the status of a helper that died
        wandb.teardown(exit_code=1)
    wandb.run = None  # or Lightning would reuse a run that could not finish


def _logger(**place: Any) -> WandbLogger:
    try:
        return _start(None, **place)
    except Exception as error:
        _stop_service()
        reason = str(error).partition("\n")[0].rstrip(". ")
    try:
        logger = _start("offline", **place)
    except (wandb.errors.UsageError, ValueError) as error:  # a setting, then, and not the server
        raise InputError(f"W&B cannot take its settings: {error}") from None
    except Exception as error:
        _stop_service()
        _report_once(f"W&B did not start ({error}).", "Runs go on, and nothing is logged to it.")
        return WandbLogger(mode="disabled", **place)
    _give_up_on_server(f"W&B did not start online ({reason}).")
    return logger


def _finish(run: wandb.Run, exit_code: int) -> None:
    with _forgiven():
        url = None if run.offline or run.disabled or exit_code else run.url
        try:
            run.finish(exit_code)
        except TimeoutError:
            _give_up_on_server(
                "W&B's server did not take all of this run in time; `wandb sync --include-online "
                f"{shlex.quote(run.settings.sync_dir)}` sends the rest."
            )
        except Exception:
            _stop_service()
            raise
        else:
            if url:
                print(f"W&B: {url}")


@contextmanager
def _files_kept_in(folder: RunFolder) -> Iterator[None]:
    """W&B would stage a callback's artifacts in the user's home. Its cache stays, if it can."""
    cache = wandb.env.get_cache_dir()
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
    names = {"WANDB_DATA_DIR"} | (set() if os.access(cache, os.W_OK) else {"WANDB_CACHE_DIR"})
    names -= os.environ.keys()
    os.environ.update(dict.fromkeys(names, str(folder.path.absolute() / "wandb")))
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)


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
    place = {"name": config.run_name + suffix, "project": os.getenv("WANDB_PROJECT", "rankpool")}
    with _files_kept_in(folder):
        trainer.logger = logger = _logger(
            **place | {key: value for key, value in config.wandb.items() if value},
            save_dir=folder.path,
            id=folder.wandb_id(preferred=os.environ.get("WANDB_RUN_ID")),  # a sweep agent's
        )
        exit_code = 1
        try:
            yield
            exit_code = 0
        finally:
            _finish(logger.experiment, exit_code)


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
    if (run := wandb_run(trainer)) and "class_accuracy" in result.get("test", {}):
        with _forgiven():
            run.log(_class_charts(result["test"]))


def _class_charts(scores: dict[str, Any]) -> dict[str, Any]:
    classes = list(scores["class_accuracy"])
    rows = [list(item) for item in scores["class_accuracy"].items()]
    table = wandb.Table(columns=["class", "accuracy"], data=rows)
    charts = {"test/class_accuracy": wandb.plot.bar(table, "class", "accuracy", "Test accuracy")}
    if scores.get("confusion_matrix") is not None and len(classes) <= MOST_CHARTED_CLASSES:
        cells = np.repeat(np.arange(len(classes) ** 2), np.ravel(scores["confusion_matrix"]))
        truths, predictions = (part.tolist() for part in np.divmod(cells, len(classes)))
        charts["test/confusion_matrix"] = wandb.plot.confusion_matrix(
            y_true=truths, preds=predictions, class_names=classes
        )
    return charts
