"""Scoring a checkpoint on the validation or test split."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities.model_helpers import is_overridden

from rankpool.config.resolve import resolve
from rankpool.config.settings import Settings, as_flags, as_list
from rankpool.data import ImageData
from rankpool.errors import InputError
from rankpool.files import write_json, write_table
from rankpool.run_folder import RunFolder, timestamp
from rankpool.runs.building import create_data, restore_data, restore_task
from rankpool.runs.tracking import log_result, tracked
from rankpool.runs.trainer import create_trainer
from rankpool.runs.trust import saved_config
from rankpool.tasks import Task
from rankpool.tasks.checkpoints import read_checkpoint
from rankpool.tasks.scores import LOGGED

# The machine that scores a run need not be like the one that trained it.
_ONE_DEVICE = {"trainer": {"accelerator": "auto", "strategy": "auto", "devices": 1, "num_nodes": 1}}


def score(trainer: Any, task: Task, data: Any, splits: Sequence[str]) -> dict[str, Any]:
    """Score a task as it stands, apart from the run's learning curves."""
    scores, before = {}, (trainer.loggers, trainer.callbacks)
    # That callback would put its last average in the place of the weights to be scored.
    trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, WeightAveraging)]
    trainer.loggers = []
    try:
        for split in (split for split in splits if is_overridden(f"{split}_dataloader", data)):
            task.results = {}
            evaluate = trainer.test if split == "test" else trainer.validate
            for logged in evaluate(task, datamodule=data, verbose=False):
                own = {name.removeprefix(f"{split}/"): value for name, value in logged.items()}
                own |= {name: own.pop(short) for name, short in LOGGED.items() if short in own}
                scores[split] = task.results | {k: own[k] for k in own if k not in task.results}
    finally:
        trainer.loggers, trainer.callbacks = before
    return {split: figures for split, figures in scores.items() if figures}


class Evaluation:
    """A run's best checkpoint, or the `ckpt_path` of the settings, scored on one split.

    Attributes:
        scores: None on every process but the first.
    """

    def __init__(
        self, folder: RunFolder | None, split: str, configs: Any, settings: Settings
    ) -> None:
        self.arguments = as_flags({"config": configs} | settings)
        if folder:
            saved_config(folder, settings)
        own = ([folder.config, *as_list(configs)], _ONE_DEVICE) if folder else (configs,)
        self.config = config = resolve(*own, settings)
        if not (source := config.ckpt_path or (folder and folder.path)):
            raise InputError("Give a run folder with --run, or --config and --ckpt_path.")
        saved, data = read_checkpoint(source), create_data(config)
        chosen = [key.split(".")[1] for key in settings if key.startswith("model.")]
        task = restore_task(config, saved, keep=chosen)
        restore_data(data, saved)
        if isinstance(data, ImageData) and task.spec:
            data.adopt(task.spec)
        task.build_for(data)
        aside = config.trainer["default_root_dir"] or (folder or RunFolder(Path())).lightning
        self.trainer: Trainer = create_trainer(
            config.trainer | {"logger": False, "default_root_dir": aside}
        )
        if not (scores := score(self.trainer, task, data, [split]).get(split)):
            raise InputError(
                f"Nothing was scored: no {split} data, or trainer.limit_{split}_batches is 0."
            )
        self.scores = scores if self.trainer.is_global_zero else None

    def save_test(self, folder: RunFolder) -> Path:
        """Keep the scores beside the run's own, since the settings may ask another question."""
        place, scores = RunFolder(folder.path / "tests" / timestamp()), dict(self.scores or {})
        write_class_tables(scores, place)
        write_json(
            place.path / "scores.json",
            without_tables({"arguments": self.arguments, "test": scores}),
        )
        with tracked(self.trainer, place, self.config, "-test"):
            log_result(self.trainer, {"test": self.scores})
        return place.path


def without_tables(result: dict[str, Any]) -> dict[str, Any]:
    """A result without what goes into the class tables."""
    test = {k: v for k, v in result.get("test", {}).items() if not k.startswith("confusion")}
    return result | ({"test": test} if test else {})


def write_class_tables(scores: dict[str, Any], folder: RunFolder) -> None:
    if "confusions" not in scores:
        return
    accuracy, counts = scores["class_accuracy"], Counter[str]()
    for name, _, count in scores["confusions"]:
        counts[name] += count
    rows = ((name, counts[name], share) for name, share in accuracy.items())
    write_table(folder.class_accuracy, [("class", "count", "accuracy"), *rows])
    if matrix := scores.get("confusion_matrix"):
        cells = ((name, *row) for name, row in zip(accuracy, matrix, strict=True))
        write_table(folder.confusion, [("true \\ predicted", *accuracy), *cells])
    else:
        write_table(folder.confusions, [("true", "predicted", "count"), *scores["confusions"]])
