"""`rankpool validate` and `rankpool test`."""

import argparse
from datetime import datetime

from rankpool.commands.summary import print_rows, score_text
from rankpool.files import write_json
from rankpool.runs.evaluate import evaluate_run, write_class_tables
from rankpool.runs.folder import RunFolder


def _parse(command: str, args: list[str]) -> tuple[RunFolder | None, str | None, list[str]]:
    parser = argparse.ArgumentParser(
        f"rankpool {command}",
        description="Score a trained network. Flags of `rankpool fit`, such as --data.root or "
        "--trainer.devices, override the run's config.",
        allow_abbrev=False,
    )
    parser.add_argument("--run", help="the run folder")
    parser.add_argument("--ckpt_path", help="a checkpoint; by default the run's best")
    known, flags = parser.parse_known_args(args)
    return RunFolder.existing(known.run) if known.run else None, known.ckpt_path, flags


def validate(args: list[str]) -> None:
    folder, checkpoint, flags = _parse("validate", args)
    if scores := evaluate_run(folder, checkpoint, "val", flags):
        print_rows([("validation accuracy", score_text(scores))])


def test(args: list[str]) -> None:
    folder, checkpoint, flags = _parse("test", args)
    if scores := evaluate_run(folder, checkpoint, "test", flags):
        print_rows([("test accuracy", score_text(scores))])
        if folder:  # beside the run's own result, since the flags may have changed the question
            place = folder.path / "tests" / f"{datetime.now():%Y-%m-%d_%H-%M-%S_%f}"
            try:
                write_class_tables(scores, place)
                write_json(place / "scores.json", {"arguments": args, "test": scores})
                print(f"{'files':<13}  {place}")
            except OSError as error:  # someone else's run can be tested all the same
                print(f"The scores were not saved: {error}")
