"""`rankpool study`, `sweep` and `report`."""

import argparse
import shlex
import sys
from typing import Any

import rankpool
from rankpool.checks import check_at_least
from rankpool.config.files import parse_yaml, shipped_names
from rankpool.config.settings import Settings, as_flags, read_flags
from rankpool.errors import InputError
from rankpool.studies.plan import MEASURES

JUDGE_BY = "what grid values and verdicts go by; by default the runs' model.select_by"


def _parser(kind: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"rankpool {kind}",
        usage="%(prog)s [FILE] [options] [flags of `rankpool fit`]",
        description=f"{description} Run again, it does only what is missing. Flags that are not "
        "listed here, such as --config or --trainer.max_epochs, go to every run.",
        epilog=f"FILE is a {kind} file, or one of: {', '.join(shipped_names(kind))}.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("where the runs are done").add_argument
    add("--out", help="the folder to fill or continue; by default studies/<name>")
    add("--workers", type=int, help="runs at a time; 0 does them in this process, for debugging")
    add("--threads", type=int, help="CPU threads of each run; fixed once a study has begun")
    add("--cluster", choices=("slurm", "local"), help="submit each run as a job, with submitit")
    job = "a Slurm job's option, such as partition=gpu, timeout_min=60 or gpus_per_node=0"
    add("--slurm", action="append", default=[], metavar="KEY=VALUE", help=job)
    add = parser.add_argument_group("if settings, data or code have changed").add_argument
    add("--redo", action="store_true", help="do the affected runs again; the old ones are kept")
    add("--accept_code", action="store_true", help="keep runs whose code was edited, and say so")
    return parser


def _parse(parser: argparse.ArgumentParser, args: list[str]) -> tuple[Any, Settings, Settings]:
    """The file, the parser's own options, and the settings of `fit`."""
    options, words = parser.parse_known_args(args)
    settings, files = read_flags(words)
    if len(files) > 1:
        parser.error(f"give one file, not {shlex.join(files)}")
    options.slurm = _pairs("--slurm", options.slurm, "{}")
    return next(iter(files), None), vars(options), settings


def _pairs(flag: str, pairs: list[str], form: str) -> Settings:
    if not all(pair.partition("=")[2] for pair in pairs):
        raise InputError(f"{flag} takes KEY=VALUE, with a value or a list of them.")
    texts = {key.strip(): form.format(text) for key, _, text in (p.partition("=") for p in pairs)}
    plain = {
        k: v
        for k, v in texts.items()
        if not (v.isdecimal() or v[0] in "[{" or v in ("true", "false"))
    }
    return {key: plain.get(key) or parse_yaml(text, f"{flag} {key}") for key, text in texts.items()}


def study(args: list[str]) -> None:
    parser = _parser("study", "Run every arm on every seed, and report which arm is better.")
    add = parser.add_argument
    experiments = "in place of --config, several experiments or files; every arm runs on each"
    add("--experiments", metavar="A,B,...", help=experiments)
    pools = "poolings, or arms of FILE; the first is the baseline. By default max,avg,awp"
    add("--pools", "--arms", metavar="A,B,...", help=pools)
    add("--seeds", help="a count (by default 5), a range such as 10-14, or a list such as 3,4,7")
    grid = "values to try, such as optimizer.lr=1e-4,1e-3; an arm's best on validation data counts"
    add("--grid", action="append", default=[], metavar="SETTING=A,B,...", help=grid)
    add("--judge_by", choices=MEASURES, help=JUDGE_BY)
    add("--note", help="a sentence for the top of the report")
    add("--dry_run", action="store_true", help="check the arms and list the missing runs")
    file, options, settings = _parse(parser, args)
    options["grid"] = _pairs("--grid", options["grid"], "[{}]")
    if results := rankpool.study(
        settings.pop("config", None), file=file, settings=settings, **options
    ):
        _exit_unless_done(results.asked)


def sweep(args: list[str]) -> None:
    parser = _parser("sweep", "Run the file that `wandb sweep` takes, with no account.")
    parser.add_argument("--count", type=int, help="trials in all; by default the file's run_cap")
    file, options, settings = _parse(parser, args)
    if file is None:
        parser.error("give a sweep file")
    check_at_least(1, count=options["count"])
    from rankpool.studies.execution.launch import launched, study_path
    from rankpool.studies.sweep import Sweep, runs_in

    search = Sweep.read(file, settings)
    if "early_terminate" in search.config:
        print("early_terminate needs W&B's server: here every trial runs to its end.")
    path, limit = (
        study_path(options.pop("out"), search.base.name),
        search.limit(options.pop("count")),
    )
    with launched(path, limit, limit, **options) as conductor:
        search.execute(conductor, limit)
    rankpool.load_study(path).report()
    if best := search.best(path):
        flags = shlex.join(as_flags(search.trial_of(best[0])))
        print(f"Best {search.metric}: {best[1]:.4f}, with {flags}")
    _exit_unless_done(runs_in(path))


def _exit_unless_done(runs: Any) -> None:
    """A failed run, unlike a diverged one, fails the command."""
    if failed := [run for run in runs if run.status() == "failed"]:
        sys.exit(
            f"{len(failed)} run(s) failed, and the same command tries them again. "
            f"The first: {failed[0].error()} ({failed[0].folder.failure})"
        )
    if not any(run.status() == "finished" for run in runs):
        sys.exit("No run finished.")


def report(args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rankpool report",
        description="Write a study's page, tables, CSV files and figures from its run folders. "
        "The study need not have ended, and its checkpoints are not read.",
        allow_abbrev=False,
    )
    parser.add_argument("study", help="the folder of a study or a sweep")
    parser.add_argument("--baseline", help="the arm to compare with; by default the study's first")
    parser.add_argument("--judge_by", choices=MEASURES, help=JUDGE_BY)
    parser.add_argument("--out", help="where to write; by default the study's folder")
    options = parser.parse_args(args)
    rankpool.load_study(options.study, options.baseline, options.judge_by).report(options.out)
