"""Which runs of a study take their pretraining from another."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rankpool.run_folder import RunFolder
from rankpool.studies.execution.jobs import Resolved
from rankpool.studies.folder import Run, runs_of
from rankpool.studies.plan import Cell, Plan


def pretraining_donors(
    plan: Plan, path: Path, resolved: Mapping[str, Resolved], missing: Sequence[Run]
) -> dict[RunFolder, RunFolder]:
    """For each run that need not pretrain, the run that has done so, or will."""
    coming = {run.folder for run in missing}
    alike: dict[tuple[str, int], list[RunFolder]] = {}

    def is_best_donor(cell: Cell) -> bool:
        # AWP's kernel computes max pooling faster than torch does.
        return resolved[cell.folder].config.flat.get("model.pool") == "awp" and not plan.sources(
            cell
        )

    # Each cell stays after those that it starts from, so no two runs wait for each other.
    cells = sorted(plan.ordered(), key=is_best_donor, reverse=True)
    for run in runs_of(replace(plan, cells=cells), path):
        identity = resolved[run.cell.folder].pretraining
        if identity and (run.folder in coming or has_pretrained(run.folder)):
            alike.setdefault((identity, run.seed), []).append(run.folder)
    donors = {}
    for folders in alike.values():
        donor = next(filter(has_pretrained, folders), folders[0])
        for folder in folders:
            if folder != donor and folder in coming and not folder.config.exists():
                donors[folder] = donor
    return donors


def has_pretrained(folder: RunFolder) -> bool:
    return folder.checkpoint("pretrained").exists()
