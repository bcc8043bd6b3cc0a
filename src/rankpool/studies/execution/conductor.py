"""Doing the runs of a plan that a study's folder still lacks."""

import os
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankpool.config.files import read_yaml
from rankpool.config.saved import former_defaults
from rankpool.errors import InputError
from rankpool.identity import versions
from rankpool.run_folder import RunFolder, timestamp
from rankpool.studies.execution import jobs
from rankpool.studies.execution.changes import outdated_runs, require_one_validation_set
from rankpool.studies.execution.donors import has_pretrained, pretraining_donors
from rankpool.studies.execution.executors import Executor
from rankpool.studies.execution.progress import StudyProgress
from rankpool.studies.folder import Run, Status, Study, runs_of
from rankpool.studies.plan import Cell, Plan

POLL_SECONDS = 0.05
LONGEST_WANDB_NAME = 128


def missing_runs(runs: Iterable[Run]) -> list[Run]:
    """Seed by seed, so that a study cut short has whole pairs. A diverged run would only repeat."""
    runs = [run for run in runs if run.status() in ("unfinished", "failed")]
    return sorted(runs, key=lambda run: run.seed)


class Conductor:
    """Adds runs to the study in one folder. A sweep calls `execute` once for each round."""

    def __init__(
        self, path: Path, executor: Executor, threads: int, redo: bool, accept_code: bool
    ) -> None:
        self.path, self.executor, self.threads = path, executor, threads
        self.redo, self.accept_code = redo, accept_code
        self.resolved: dict[str, jobs.Resolved] = {}

    def check(self, asked: Plan) -> tuple[Study, list[Run]]:
        """Refuse a plan with a bad arm, or one that contradicts the folder. Writes nothing.

        Returns:
            The study as it will be, and the runs to redo.
        """
        earlier = Study.earlier(self.path)
        plan = _with_earlier_runs(asked, earlier)
        plan.checked_baseline()
        _require_sources(plan, missing_runs(runs_of(asked, self.path)))
        # The earlier arms too, under today's settings: they will be compared with the new ones.
        cells = [cell for cell in plan.ordered() if cell.folder not in self.resolved]
        needed = [source for cell in cells for source in plan.sources(cell).values()]
        cells = [cell for cell in plan.ordered() if cell in cells or cell in needed]
        self.resolved |= self.resolve(plan, cells)
        require_one_validation_set(plan, self.resolved)

        full_epochs = {cell.series: self.resolved[cell.folder].full_epochs for cell in plan.cells}
        study = Study(self.path, plan, self.threads, full_epochs)
        for cell in plan.cells:
            study.defaults.setdefault(cell.series, {}).update(self.resolved[cell.folder].defaults)
        if earlier:
            study.accepted_code, study.looks = earlier.accepted_code, earlier.looks
        if self.accept_code:
            found = [run.identity() for run in runs_of(plan, self.path)]
            code = versions(
                [*filter(None, found), *(own.identity for own in self.resolved.values())]
            )
            edited = {digest for digests in code.values() if len(digests) > 1 for digest in digests}
            study.accepted_code = sorted({*study.accepted_code, *edited})
        before = _seed_counts(earlier.plan) if earlier else {}
        for series, now in _seed_counts(plan).items():
            # A study of format 1 has had one look, at the seeds that it had.
            looks = study.looks.get(series) or [before.get(series, now)]
            study.looks[series] = [count for count in looks if count < now] + [now]
        return study, outdated_runs(study, self.resolved, self.redo)

    def resolve(self, plan: Plan, cells: list[Cell]) -> dict[str, jobs.Resolved]:
        self.executor.share_code(repr(plan))
        return self.executor.call(jobs.check_cells, plan, cells)

    def execute(self, asked: Plan) -> None:
        study, outdated = self.check(asked)
        shelf = self.path / "superseded" / timestamp()
        for run in outdated:
            os.renames(run.folder.path, shelf / run.folder.path.relative_to(self.path))
        if outdated:
            print(f"{len(outdated)} outdated run(s) have moved to {shelf}.")
        study.write()
        wanted = {run.folder: run for run in [*runs_of(asked, self.path), *outdated]}.values()
        waiting, total = missing_runs(wanted), len(wanted)
        if not waiting:
            print(f"All {total} run(s) are done.")
            return
        print(f"{len(waiting)} of {total} run(s) to do, {self.executor.description}.", flush=True)
        donors = pretraining_donors(study.plan, self.path, self.resolved, waiting)
        if donors:
            print(f"{len(donors)} of them take over another's pretraining.", flush=True)
        epochs = {run.folder: self._epochs_left(run, run.folder in donors) for run in waiting}
        with StudyProgress(epochs) as progress:
            self._drain(study.plan, waiting, donors, progress)
        print(progress.summary())

    def _epochs_left(self, run: Run, skips_pretraining: bool) -> range:
        settings = self.resolved[run.cell.folder].config.flat
        first = settings["finetune.start_epoch"] if skips_pretraining else run.folder.epochs_done()
        return range(first, settings["trainer.max_epochs"] or 1)

    def _drain(
        self,
        plan: Plan,
        waiting: list[Run],
        donors: dict[RunFolder, RunFolder],
        progress: StudyProgress,
    ) -> None:
        running: list[tuple[Run, Future[Any]]] = []
        open_folders = {run.folder for run in waiting}

        def is_ready(run: Run) -> bool:
            donor = donors.get(run.folder)
            if donor and donor in open_folders and not has_pretrained(donor):
                return False
            return not any(s.folder in open_folders for s in _sources(plan, run).values())

        def end(run: Run) -> None:
            open_folders.remove(run.folder)
            progress.finish(run, [other for other, _ in running])

        while open_folders:
            while len(running) < self.executor.size and (
                run := next(filter(is_ready, waiting), None)
            ):
                waiting.remove(run)
                lacking = [s for s in _sources(plan, run).values() if s.status() != "finished"]
                if lacking:
                    status: Status = "diverged" if lacking[0].status() == "diverged" else "failed"
                    run.record_failure(
                        status, f"It starts from {lacking[0].label}, which {status}."
                    )
                    end(run)
                else:
                    running.append((run, self._submit(plan, run, donors.get(run.folder))))
            ended = [entry for entry in running if entry[1].done()]
            for entry in ended:
                running.remove(entry)
                _collect(*entry)
                end(entry[0])
            if running and not ended:
                progress.update(run for run, _ in running)
                time.sleep(POLL_SECONDS)

    def _submit(self, plan: Plan, run: Run, donor: RunFolder | None) -> Future[Any]:
        config = self.resolved[run.cell.folder].config
        starts = {key.split(".")[1]: str(s.folder.path) for key, s in _sources(plan, run).items()}
        place = {
            "group": config.wandb["group"] or f"{plan.name}/{self.path.name}"[-LONGEST_WANDB_NAME:],
            "name": f"{run.cell.label[: LONGEST_WANDB_NAME - 16]} seed {run.seed}",
        }
        own: Any = {"finetune": config.finetune | starts, "wandb": config.wandb | place}
        config = replace(config, seed_everything=run.seed, run_dir=str(run.folder.path), **own)
        # A donor that ended early leaves the run to pretrain for itself.
        pretrained = donor.checkpoint("pretrained") if donor and has_pretrained(donor) else None
        return self.executor.submit(jobs.train, run, config, self.threads, pretrained)


def _seed_counts(plan: Plan) -> dict[str, int]:
    """For each arm on each experiment, the most seeds at any of its grid values."""
    counts: dict[str, int] = {}
    for cell in plan.cells:
        counts[cell.series] = max(counts.get(cell.series, 0), len(cell.seeds))
    return counts


def _sources(plan: Plan, run: Run) -> dict[str, Run]:
    return {key: replace(run, cell=cell) for key, cell in plan.sources(run.cell).items()}


def _require_sources(plan: Plan, missing: list[Run]) -> None:
    coming = {run.folder for run in missing}
    for run in missing:
        for source in _sources(plan, run).values():
            if source.folder not in coming and source.status() in ("unfinished", "failed"):
                raise InputError(
                    f"{run.label} starts from {source.label}, which has not run. "
                    f"Add {source.cell.arm} to --pools."
                )


def _collect(run: Run, pending: Future[Any]) -> None:
    try:
        pending.result()
    except Exception as error:  # the process died, so it could not say so itself
        if run.status() in ("unfinished", "failed"):
            killed = " If memory ran out, try fewer --workers." * ("SIGKILL" in str(error))
            run.record_failure("failed", f"Its process ended early.{killed}", str(error))


def _with_earlier_runs(plan: Plan, earlier: Study | None) -> Plan:
    """Keep every run that the folder has begun in the study, asked for this time or not."""
    if earlier is None:
        return plan
    if bool(plan.experiments) != bool(earlier.plan.experiments):
        flag = "--experiments" if earlier.plan.experiments else "one --config"
        raise InputError(
            f"The study in {earlier.path} began with {flag}. Keep to that, or choose another --out."
        )
    cells = {}
    overrides = {cell.arm: cell.overrides for cell in plan.cells}
    for old in earlier.plan.cells:
        if begun := [
            seed for seed in old.seeds if Run(old, seed, earlier.path).folder.path.exists()
        ]:
            own = overrides.get(old.arm, old.overrides)
            cells[old.folder] = replace(old, overrides=own, seeds=begun)
    former = dict(earlier.plan.former_defaults)
    for run in runs_of(earlier.plan, earlier.path):
        if run.cell.series not in former and run.folder.config.exists():
            former[run.cell.series] = former_defaults(read_yaml(run.folder.config))
    for cell in plan.cells:
        begun = cells[cell.folder].seeds if cell.folder in cells else []
        cells[cell.folder] = replace(cell, seeds=sorted({*cell.seeds, *begun}))
    baseline = plan.baseline or earlier.plan.baseline
    experiments = earlier.plan.experiments | plan.experiments
    used = {cell.experiment for cell in cells.values()}
    return replace(
        plan,
        experiments={name: own for name, own in experiments.items() if name in used},
        judge_by=plan.judge_by or earlier.plan.judge_by,
        cells=list(cells.values()),
        former_defaults=former,
        note=plan.note or earlier.plan.note,
        baseline=baseline if any(cell.arm == baseline for cell in cells.values()) else None,
    )
