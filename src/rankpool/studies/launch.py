"""What `study` and `sweep` share: the options that say where runs are done, and the ending."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from rankpool.errors import InputError, require_at_least

if TYPE_CHECKING:
    from rankpool.studies.execute import Conductor
    from rankpool.studies.folder import Run

MOST_CLUSTER_JOBS = 100
CLUSTER_DEFAULTS = {"name": "rankpool", "timeout_min": 240, "mem_gb": 16}


def add_launch_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("where the runs are done").add_argument
    add("--out", help="the folder to fill or continue; by default studies/<name>")
    add(
        "--workers",
        type=int,
        help="runs at a time; by default one for each core, or up to four for each GPU. "
        "0 does them in this process, for debugging",
    )
    add("--threads", type=int, help="CPU threads of each run; fixed once a study has begun")
    add("--cluster", choices=("slurm", "local"), help="submit each run as a job, with submitit")
    add(
        "--slurm",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of each job, such as partition=gpu, timeout_min=60 or gpus_per_node=0; "
        "implies --cluster slurm",
    )


def split_file(rest: list[str]) -> tuple[str | None, list[str]]:
    """Tell the file from `fit`'s flags. Argparse would take a flag's value for it."""
    awaits_value = is_list = False
    for index, word in enumerate(rest):
        if word.startswith("--"):
            awaits_value, is_list = "=" not in word, word == "--plugins"
        elif awaits_value or is_list:
            awaits_value = False
        else:
            return word, rest[:index] + rest[index + 1 :]
    return None, rest


def study_path(options: argparse.Namespace, name: str) -> Path:
    return Path(options.out or Path("studies", name)).expanduser().absolute()


@contextmanager
def launched(
    options: argparse.Namespace, path: Path, runs: int, missing: int
) -> Iterator["Conductor"]:
    """Claim the folder, and start no more workers than there are missing runs."""
    from rankpool.studies.execute import Conductor
    from rankpool.studies.executors import Cluster, Executor, Workers
    from rankpool.studies.folder import Study, claimed
    from rankpool.studies.machine import Machine

    cluster = options.cluster or ("slurm" if options.slurm else None)
    require_at_least(1 if cluster else 0, workers=options.workers)
    require_at_least(1, threads=options.threads)
    with claimed(path):
        machine, earlier = Machine.here(), Study.earlier(path)
        if earlier and options.threads not in (None, earlier.threads):
            raise InputError(
                f"This study began with --threads {earlier.threads}. Another count would round "
                "sums differently, so its runs would not repeat."
            )
        usual = 1 if cluster else machine.threads(runs)
        threads = earlier.threads if earlier else options.threads or usual
        executor = Executor()
        if cluster:
            on_slurm = cluster == "slurm"
            size = options.workers or (MOST_CLUSTER_JOBS if on_slurm else machine.cores)
            resources = {"cpus_per_task": threads + 1, "gpus_per_node": int(on_slurm)}
            settings = CLUSTER_DEFAULTS | resources | _job_options(options.slurm)
            executor = Cluster(cluster, path / "jobs", size, settings)
        elif options.workers != 0:
            executor = Workers(machine.places(threads, options.workers)[: max(1, missing)], threads)
        try:
            with closing(executor):
                yield Conductor(path, executor, threads)
        except KeyboardInterrupt:
            print("Stopped. The same command continues from here.", file=sys.stderr)
            raise


def finish(path: Path, runs: list["Run"], ending: str = "") -> None:
    """Write and print the report. A failed run, unlike a diverged one, fails the command."""
    from rankpool.studies.analysis import Analysis
    from rankpool.studies.report import summary_text, write_report

    analysis = Analysis(path)
    write_report(analysis, path)
    print(f"\n{summary_text(analysis, path)}\n{ending}".rstrip(), flush=True)
    if failed := [run for run in runs if run.status() == "failed"]:
        sys.exit(
            f"{len(failed)} run(s) failed, and the same command tries them again. "
            f"The first: {failed[0].error()} ({failed[0].failure})"
        )
    if not any(run.status() == "finished" for run in runs):
        sys.exit("No run finished.")


def _job_options(pairs: list[str]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        key, _, text = pair.partition("=")
        if not text:
            raise InputError(f"--slurm takes KEY=VALUE, not {pair!r}.")
        # Otherwise text, since YAML would read the time 12:00:00 as a number of seconds.
        is_data = text.isdecimal() or text.startswith(("[", "{")) or text in ("true", "false")
        try:
            options[key.removeprefix("slurm_")] = yaml.safe_load(text) if is_data else text
        except yaml.YAMLError:
            raise InputError(f"Cannot read the value of --slurm {pair}") from None
    return options
