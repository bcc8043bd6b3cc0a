"""The report's sentences: the verdicts, what qualifies them, and how the runs were made."""

import math
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from rankpool.config.settings import as_flags, value_text
from rankpool.studies.analysis import Analysis
from rankpool.studies.plan import seeds_text
from rankpool.studies.report.numbers import PERCENT, p_text
from rankpool.studies.statistics import MOST_SEEDS, Comparison

CAVEATS = {
    "correction": "The interval excludes zero, but unlike the verdict it is not corrected for the "
    "number of arms, or for seeds being added after a look at the results.",
    "divergence": "The one that is ahead diverged on other seeds, which the interval leaves out.",
}


def verdicts(analysis: Analysis) -> list[str]:
    return [
        f"{arm} was tested on other data than {analysis.baseline}, so there is no verdict."
        if arm in analysis.apart
        else _verdict(arm, analysis.baseline, test)
        for arm, test in analysis.accuracy.items()
    ]


def _verdict(arm: str, baseline: str, test: Comparison) -> str:
    count, points = len(test.differences), f"{PERCENT.text(test.diff, '+')} points"
    if not test.verdict:
        found = f"{points} on one seed" if count else "no seed has a test score for both"
        return f"{arm} against {baseline}: {found}. A verdict needs two seeds or more."
    if not any(test.differences):
        return f"{arm} against {baseline} is inconclusive: equal accuracy on each of {count} seeds."
    p = p_text(test.p_adjusted)
    interval = "" if test.has_no_spread else f"95% interval {PERCENT.interval(test)}, "
    seeds = f"{count} seeds" + (f", look {test.look}" if test.look > 1 else "")
    evidence = f"{points} ({interval}corrected p {p if '<' in p else f'= {p}'}, {seeds})."
    if test.verdict != "inconclusive":
        parts = [f"{arm} is {test.verdict} than {baseline}: {evidence}", _ruled_out(test)]
    else:
        opening = f"{arm} against {baseline} is inconclusive: {evidence}"
        parts = [opening, CAVEATS.get(test.caveat, ""), _ruled_out(test), _outlook(test)]
    return " ".join(filter(None, parts))


def _ruled_out(test: Comparison) -> str:
    if math.isnan(test.bound_low):
        return ""
    # Without a verdict there is a bound on each side of zero; with one, only the far bound is news.
    limits = [
        f"a {change} of more than {PERCENT.text(bound)} points"
        for change, bound, excluded in [
            ("gain", test.bound_high, "worse"),
            ("drop", -test.bound_low, "better"),
        ]
        if test.verdict != excluded and bound < 1  # no accuracy can change by more
    ]
    return f"The data rules out {' and '.join(limits) or 'nothing yet'}."


def _outlook(test: Comparison) -> str:
    if math.isnan(test.seeds_needed):
        return ""
    if math.isinf(test.seeds_needed):
        return f"Even {MOST_SEEDS} seeds are unlikely to settle a difference this small."
    return f"About {test.seeds_needed} seeds in all would settle a difference of this size."


def cautions(analysis: Analysis) -> list[str]:
    """What a reader must know before trusting the verdicts."""
    notes = [analysis.study.plan.note, shortening(analysis), *_lost_runs(analysis)]
    if analysis.is_search:
        notes.append(
            "No run was scored on test data, so there is no verdict. The best validation score "
            "is partly luck: confirm the choice on fresh seeds."
        )
    elif any(g.count("unfinished") or g.count("failed") for g in analysis.chosen.values()):
        notes.append(
            "Verdicts are provisional until the missing runs finish: stopping because one has "
            "appeared makes a false verdict more likely than 5%."
        )
    notes += _grid_edges(analysis)
    if analysis.edited_code:
        notes.append(
            f"The code of {', '.join(analysis.edited_code)} was edited between the runs, and that "
            "was accepted as making no difference."
        )
    if unknown := sum(bool(record.result) and not record.identity for record in analysis.records):
        notes.append(
            f"{unknown} run(s) have no fingerprints, so their data and code were not checked."
        )
    notes += [
        f"{arm} differs from {analysis.baseline} by the same amount on every seed, so its p is "
        "that of a sign test, and it has no interval."
        for arm, test in analysis.accuracy.items()
        if test.has_no_spread and test.diff
    ]
    for what, path in [
        ("test set sizes", ("test", "count")),
        ("devices", ("hardware", "device")),
        ("versions of rankpool", ("versions", "rankpool")),
        ("versions of torch", ("versions", "torch")),
    ]:
        if len(values := _recorded(analysis, *path)) > 1:
            notes.append(f"The runs had different {what}: {', '.join(values)}.")
    return list(filter(None, notes))


def shortening(analysis: Analysis) -> str:
    notes = []
    for arm, group in analysis.chosen.items():
        epochs, full = group.settings.get("trainer.max_epochs"), analysis.study.full_epochs.get(arm)
        if epochs and full and 0 < epochs < full:
            notes.append(f"{epochs} of the experiment's {full} epochs")
        for limit in ("limit_train_batches", "limit_test_batches", "max_steps", "max_time"):
            value = group.settings.get(f"trainer.{limit}")
            skips_test = limit == "limit_test_batches" and value == 0
            if str(value) not in ("None", "-1", "1.0") and not skips_test:
                notes.append(f"{limit} = {value}")
    return f"Shortened: {', '.join(dict.fromkeys(notes))}." if notes else ""


def _lost_runs(analysis: Analysis) -> Iterator[str]:
    endings = {"diverged": "diverged", "failed": "failed", "unfinished": "did not finish"}
    for groups in analysis.groups.values():
        for group in groups:
            lost = [
                f"seed(s) {seeds_text(seeds)} {ending}"
                for status, ending in endings.items()
                if (seeds := [r.run.seed for r in group.records if r.status == status])
            ]
            if lost:
                done = f"{len(group.finished)} of {len(group.records)} runs finished"
                yield f"{group.cell.label}: {done}; {'; '.join(lost)}."


def _grid_edges(analysis: Analysis) -> Iterator[str]:
    for arm, groups in analysis.groups.items():
        for key, value in analysis.chosen[arm].cell.grid.items():
            tried = [group.cell.grid[key] for group in groups if key in group.cell.grid]
            is_range = all(map(is_number, tried)) and len(set(tried)) > 2
            if is_range and value in (min(tried), max(tried)) and analysis.chosen[arm].finished:
                yield f"The best {key} for {arm}, {value}, is at the edge of the values tried."


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def setting(analysis: Analysis) -> str:
    """The experiment in a few words, for a caption."""
    groups = analysis.chosen.values()
    names = _distinct(group.settings.get("name") for group in groups) or [analysis.study.plan.name]
    epochs = _distinct(group.settings.get("trainer.max_epochs") for group in groups)
    length = f", {' or '.join(epochs)} epochs" if epochs else ""
    return f"{', '.join(names)}{length}{' (shortened)' if shortening(analysis) else ''}"


def method(analysis: Analysis) -> list[tuple[str, str]]:
    """How the runs were made, as (name, text) rows."""
    plan, records = analysis.study.plan, analysis.records
    versions = [
        f"{package} {' or '.join(_recorded(analysis, 'versions', package))}"
        for package in ("rankpool", "torch", "lightning", "python")
        if _recorded(analysis, "versions", package)
    ]
    rows = [
        ("Experiment", setting(analysis)),
        ("Flags of every run", shlex.join([*as_flags(plan.settings), *as_flags(plan.flags)])),
        *(
            (f"Arm {arm}", shlex.join(as_flags(group.cell.overrides | group.cell.grid)))
            for arm, group in analysis.chosen.items()
        ),
        ("Seeds", seeds_text(sorted({record.run.seed for record in records}))),
        ("Validation samples", ", ".join(_recorded(analysis, "val", "count"))),
        ("Test samples", ", ".join(_recorded(analysis, "test", "count"))),
        ("Device", ", ".join(_recorded(analysis, "hardware", "device"))),
        ("CPU threads of each run", ", ".join(_recorded(analysis, "hardware", "threads"))),
        ("Precision", ", ".join(_distinct(r.result.get("precision") for r in records))),
        ("Versions", ", ".join(versions)),
        ("Commit", ", ".join(_distinct(r.result.get("git_commit") for r in records))),
    ]
    return [row for row in rows if row[1]]


def _recorded(analysis: Analysis, section: str, key: str) -> list[str]:
    return _distinct(record.result.get(section, {}).get(key) for record in analysis.records)


def _distinct(values: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(value_text(value) for value in values if value is not None))
