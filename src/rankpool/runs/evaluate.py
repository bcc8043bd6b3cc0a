"""Scoring a checkpoint on the validation or test split."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from rankpool.errors import InputError
from rankpool.files import write_json, write_table
from rankpool.runs.experiment import Experiment
from rankpool.runs.folder import RunFolder, timestamp
from rankpool.runs.quiet import quiet
from rankpool.runs.tracking import log_result, tracked
from rankpool.tasks.checkpoints import read_checkpoint

# The machine that scores a run need not be like the one that trained it.
_ONE_DEVICE = (
    *("--trainer.accelerator=auto", "--trainer.strategy=auto"),
    *("--trainer.devices=1", "--trainer.num_nodes=1"),
)


def score(trainer: Trainer, experiment: Experiment, splits: Sequence[str]) -> dict[str, Any]:
    """Score the experiment's model as it stands, apart from the run's learning curves."""
    model, scores = experiment.model, {}
    loggers, trainer.loggers = trainer.loggers, []
    try:
        for split in splits:
            model.results = {}
            evaluate = trainer.test if split == "test" else trainer.validate
            evaluate(model, datamodule=experiment.datamodule, verbose=False)
            if model.results:
                scores[split] = model.results
    finally:
        trainer.loggers = loggers
    return scores


class Evaluation:
    """A run's best checkpoint, or another, scored on one split.

    Attributes:
        scores: None on every process but the first.
    """

    def __init__(
        self, folder: RunFolder | None, checkpoint: str | None, split: str, args: Sequence[str] = ()
    ) -> None:
        source = checkpoint or (folder and folder.path)
        if not source:
            raise InputError("Give a run folder with --run, or --config and --ckpt_path.")
        own = [f"--config={folder.config}", *_ONE_DEVICE] if folder else []
        self.args = [*([f"--ckpt_path={checkpoint}"] if checkpoint else []), *args]
        with quiet():
            self.experiment = Experiment([*own, *args], "test" if split == "test" else "validate")
            self._restore(read_checkpoint(source))
            self.trainer = self.experiment.create_trainer(logger=False, enable_checkpointing=False)
            scores = score(self.trainer, self.experiment, [split]).get(split)
        if scores is None:
            raise InputError(f"Nothing was scored, because trainer.limit_{split}_batches is 0.")
        self.scores = scores if self.trainer.is_global_zero else None

    def _restore(self, saved: dict[str, Any]) -> None:
        self.experiment.assemble()
        model, data = self.experiment.model, self.experiment.datamodule
        model.restore(saved)
        # Poolings without parameters fit each other's checkpoints, and would score badly.
        for key in ("pool", "global_pool"):
            trained, given = saved["hyper_parameters"][key], model.hparams[key]
            chosen = any(arg.partition("=")[0] == f"--model.{key}" for arg in self.args)
            if trained != given and not chosen:
                raise InputError(
                    f"The checkpoint was trained with {key}={trained}, and the config has "
                    f"{given}. Say which to score with --model.{key}."
                )
        data.load_state_dict(saved.get(type(data).__qualname__, {}))  # as Lightning stores it
        data.adopt(model.spec)
        model.build_for(data)

    def save_test(self, folder: RunFolder) -> Path:
        """Keep the scores beside the run's own, since the flags may have changed the question."""
        assert self.scores is not None
        place, config = RunFolder(folder.path / "tests" / timestamp()), self.experiment.config
        scores = dict(self.scores)
        write_class_tables(scores, place.path)
        write_json(place.path / "scores.json", {"arguments": self.args, "test": scores})
        if config.trainer.logger in (None, True):
            name = f"{self.experiment.run_name}-test"
            with quiet(), tracked(self.trainer, place, self.experiment.tracking, name):
                log_result(self.trainer, {"test": self.scores})
        return place.path


def write_class_tables(scores: dict[str, Any], folder: Path) -> None:
    """Move a test's confusion matrix out of its scores, into CSV files."""
    if (matrix := scores.pop("confusion_matrix", None)) is None:
        return
    accuracy = scores["class_accuracy"]
    rows = dict(zip(accuracy, matrix, strict=True))
    write_table(
        folder / "class_accuracy.csv",
        [("class", "count", "accuracy"), *((n, sum(row), accuracy[n]) for n, row in rows.items())],
    )
    write_table(
        folder / "confusion_matrix.csv",
        [("true \\ predicted", *rows), *((name, *row) for name, row in rows.items())],
    )
