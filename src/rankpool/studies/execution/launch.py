"""Claiming a study's folder, choosing where its runs are done, and ending with its report."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rankpool.checks import check_at_least, check_choice
from rankpool.errors import InputError
from rankpool.studies.execution.cluster import Cluster
from rankpool.studies.execution.conductor import Conductor, missing_runs
from rankpool.studies.execution.executors import Executor, Workers
from rankpool.studies.execution.machine import Machine
from rankpool.studies.folder import Study, claimed, runs_of
from rankpool.studies.plan import Plan
from rankpool.studies.results import StudyResults

MOST_CLUSTER_JOBS = 100
CLUSTER_DEFAULTS = {"name": "rankpool", "timeout_min": 240, "mem_gb": 16, "max_num_timeout": 10}


def study_path(out: str | Path | None, name: str) -> Path:
    return Path(out or Path("studies", name)).expanduser().absolute()


def execute_study(
    plan: Plan, out: str | Path | None, dry_run: bool, **where: Any
) -> StudyResults | None:
    path = study_path(out, plan.name)
    runs = runs_of(plan, path)
    missing = missing_runs(runs)
    most = len(runs if where.get("redo") else missing)
    with launched(path, len(runs), 0 if dry_run else most, **where) as conductor:
        print(f"Checking {len(plan.cells)} configuration(s).", flush=True)
        if dry_run:
            missing += [run for run in conductor.check(plan)[1] if run not in missing]
            print(*(run.label for run in missing), sep="\n")
            print(f"{len(missing)} of {len(runs)} run(s) are missing from {path}.")
            return None
        conductor.execute(plan)
    return StudyResults(path, asked=runs).report()


@contextmanager
def launched(
    path: Path,
    runs: int,
    missing: int,
    workers: int | None = None,
    threads: int | None = None,
    cluster: str | None = None,
    slurm: Mapping[str, Any] | None = None,
    redo: bool = False,
    accept_code: bool = False,
) -> Iterator[Conductor]:
    """Claim the folder, and start no more workers than there are missing runs."""
    if cluster := cluster or ("slurm" if slurm else None):
        check_choice("cluster", cluster, ("slurm", "local"))
    check_at_least(1 if cluster else 0, workers=workers)
    check_at_least(1, threads=threads)
    with claimed(path):
        machine, earlier = Machine.here(), Study.earlier(path)
        if earlier and threads not in (None, earlier.threads):
            raise InputError(
                f"This study began with --threads {earlier.threads}. Another count would round "
                "sums differently, so its runs would not repeat."
            )
        threads = (
            earlier.threads if earlier else threads or (1 if cluster else machine.threads(runs))
        )
        executor = Executor()
        if cluster:
            size = workers or (MOST_CLUSTER_JOBS if cluster == "slurm" else machine.cores)
            resources = {"cpus_per_task": threads + 1, "gpus_per_node": int(cluster == "slurm")}
            executor = Cluster(
                cluster, path / "jobs", size, CLUSTER_DEFAULTS | resources, slurm or {}
            )
        elif workers != 0:
            executor = Workers(machine.places(threads, workers)[: max(1, missing)], threads)
        try:
            with closing(executor):
                yield Conductor(path, executor, threads, redo, accept_code)
        except KeyboardInterrupt:
            print("Stopped. The same command continues from here.", file=sys.stderr)
            raise
