"""`rankpool fit`, `validate` and `test`."""

import argparse
import re

import rankpool
from rankpool.commands.summary import missed_rows, print_rows, result_rows, score_text
from rankpool.config.settings import Settings, read_flags
from rankpool.errors import InputError


def only_flags(words: list[str]) -> Settings:
    settings, others = read_flags(words)
    if others:
        raise InputError(f"{others[0]!r} is not a flag. An experiment goes after --config.")
    return settings


def fit(args: list[str]) -> None:
    asks = [word for word in args if word.split("=")[0] in ("-h", "--help", "--print_config")]
    asks += [word for word in args if re.match(r"--\w+\.help", word)]  # --data.help Omniglot
    words = [re.sub(r"^(--\w+)\.help", r"\1", w) for w in args if w not in asks or ".help" in w]
    settings = only_flags([word for word in words if word != "--accept_code"])
    configs, resume = settings.pop("config", None), settings.pop("resume", None)
    if asks:
        from rankpool.commands.help import print_config, print_help

        (print_config if "print_config" in asks[0] else print_help)(configs, settings)
        raise SystemExit(0)
    if run := rankpool.fit(configs, settings, resume=resume, accept_code="--accept_code" in args):
        print_rows([*result_rows(run.result), ("files", str(run.path))])


def validate(args: list[str]) -> None:
    _evaluate("validate", "val", args)


def test(args: list[str]) -> None:
    _evaluate("test", "test", args)


def _evaluate(command: str, split: str, args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        f"rankpool {command}",
        description="Score a run's best checkpoint, or the one after --ckpt_path. Flags of "
        "`rankpool fit`, such as --data.root or --trainer.devices, override the run's config.",
        allow_abbrev=False,
    )
    parser.add_argument("--run", help="the run folder")
    options, words = parser.parse_known_args(args)
    from rankpool.run_folder import RunFolder
    from rankpool.runs.evaluate import Evaluation
    from rankpool.runs.process import run_conditions

    folder, settings = options.run and RunFolder.existing(options.run), only_flags(words)
    with run_conditions():
        evaluation = Evaluation(folder, split, settings.pop("config", None), settings)
        if evaluation.scores is None:
            return
        title = "test" if split == "test" else "validation"
        rows = [
            (f"{title} accuracy", score_text(evaluation.scores)),
            *missed_rows(evaluation.scores),
        ]
        try:
            if folder and split == "test":
                rows.append(("files", str(evaluation.save_test(folder))))
        except OSError as error:  # someone else's run can be tested all the same
            rows.append(("files", f"not saved: {error}"))
        finally:
            print_rows(rows)
