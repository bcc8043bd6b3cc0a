"""Keeping runs that were made from different things out of one comparison."""

from collections.abc import Mapping
from dataclasses import replace

from rankpool.config.settings import value_text
from rankpool.errors import InputError
from rankpool.identity import edited_code
from rankpool.studies.execution.jobs import Resolved
from rankpool.studies.folder import Run, Study, differences, runs_of
from rankpool.studies.plan import Plan
from rankpool.studies.records import lacks


def require_one_validation_set(plan: Plan, resolved: Mapping[str, Resolved]) -> None:
    """A grid would otherwise choose the easier data."""
    first = {cell.series: cell for cell in reversed(plan.cells)}
    for cell in plan.cells:
        if len({resolved[c.folder].identity.data["val"] for c in (cell, first[cell.series])}) > 1:
            raise InputError(
                f"{first[cell.series].label} and {cell.label} have different validation data, so a "
                "grid cannot choose between them. Make each an arm of its own."
            )


def outdated_runs(study: Study, resolved: Mapping[str, Resolved], redo: bool) -> list[Run]:
    """The runs that today's settings, data or code would not repeat. Only `redo` allows any."""
    outdated: dict[object, tuple[Run, list[str]]] = {}
    for run in runs_of(replace(study.plan, cells=study.plan.ordered()), study.path):
        if run.folder.has_trained or run.status() == "diverged":
            sources = [replace(run, cell=cell) for cell in study.plan.sources(run.cell).values()]
            reasons = _changes(study, run, resolved[run.cell.folder])
            reasons += [f"it starts from {s.cell.label}" for s in sources if s.folder in outdated]
            if reasons:
                outdated[run.folder] = run, reasons
    if outdated and not redo:
        arms: dict[str, dict[str, None]] = {}
        for run, reasons in outdated.values():
            arms.setdefault("; ".join(reasons), {})[run.cell.label] = None
        lines = "".join(f"  {', '.join(labels)}: {why}\n" for why, labels in arms.items())
        accept = " If the edit is harmless, --accept_code keeps the runs."
        accept = accept if "the code of" in lines else ""
        raise InputError(
            f"{len(outdated)} run(s) in {study.path} were made from something else:\n{lines}"
            f"--redo does just those again, and keeps the old ones.{accept} "
            "Or undo the change, or choose another --out."
        )
    return [run for run, _ in outdated.values()]


def _changes(study: Study, run: Run, now: Resolved) -> list[str]:
    saved, identity = study.settings_of(run), run.identity()
    if not saved:
        return []
    changed = differences(saved, now.config.flat, has_fingerprints=bool(identity))
    for key, source in study.plan.sources(run.cell).items():
        place = f"{source.folder}/seed{run.seed}"
        changed[key] = (saved.get(key), place)
        if str(saved.get(key)).endswith(place):  # the study may have been moved since
            del changed[key]
    if saved.get("seed_everything") != run.seed:
        changed["seed_everything"] = (saved.get("seed_everything"), run.seed)
    reasons = [
        f"{k} was {value_text(a)} and is now {value_text(b)}" for k, (a, b) in changed.items()
    ]
    measure = study.plan.judge_by
    if measure and run.status() == "finished" and lacks(run.folder.read_result(), measure):
        reasons.append(f"they have no {measure} to judge by")
    if identity:
        reasons += identity.changes(now.identity)
        if edited := edited_code([identity, now.identity], study.accepted_code):
            reasons.append(f"the code of {', '.join(edited)} has changed")
    return reasons
