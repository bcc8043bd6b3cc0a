"""`rankpool validate` and `rankpool test`."""

import argparse

from rankpool.commands.summary import print_rows, score_text
from rankpool.runs.evaluate import Evaluation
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
    if scores := Evaluation(folder, checkpoint, "val", flags).scores:
        print_rows([("validation accuracy", score_text(scores))])


def test(args: list[str]) -> None:
    folder, checkpoint, flags = _parse("test", args)
    evaluation = Evaluation(folder, checkpoint, "test", flags)
    if evaluation.scores is None:
        return
    rows = [("test accuracy", score_text(evaluation.scores))]
    try:
        if folder:
            rows.append(("files", str(evaluation.save_test(folder))))
    except OSError as error:  # someone else's run can be tested all the same
        rows.append(("files", f"not saved: {error}"))
    finally:
        print_rows(rows)
