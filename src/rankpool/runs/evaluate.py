"""Scoring a checkpoint on the validation or test split."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from rankpool.errors import InputError
from rankpool.files import write_table
from rankpool.runs.experiment import Experiment
from rankpool.runs.folder import RunFolder
from rankpool.runs.quiet import quiet
from rankpool.tasks.checkpoints import read_checkpoint

# The machine that scores a run need not be like the one that trained it.
_ONE_DEVICE = ("accelerator=auto", "strategy=auto", "devices=1", "num_nodes=1")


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


def evaluate_run(
    folder: RunFolder | None, checkpoint: str | None, split: str, args: Sequence[str] = ()
) -> dict[str, Any] | None:
    """Score a run's best checkpoint, or another. Of several processes, the first returns scores."""
    own = [f"--config={folder.config}", *(f"--trainer.{f}" for f in _ONE_DEVICE)] if folder else []
    with quiet():
        experiment = Experiment([*own, *args], "test" if split == "test" else "validate")
        source = checkpoint or (folder and folder.path)
        if not source:
            raise InputError("Give a run folder with --run, or --config and --ckpt_path.")
        experiment.assemble()
        model, data = experiment.model, experiment.datamodule
        saved = read_checkpoint(source)
        model.restore(saved)
        data.load_state_dict(saved.get(type(data).__qualname__, {}))  # as Lightning stores it
        data.adopt(model.spec)
        model.build_for(data)
        trainer = experiment.create_trainer(logger=False, enable_checkpointing=False)
        scores = score(trainer, experiment, [split]).get(split)
    if scores is None:
        raise InputError(f"Nothing was scored, because trainer.limit_{split}_batches is 0.")
    return scores if trainer.is_global_zero else None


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
