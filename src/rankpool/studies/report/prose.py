"""The report's sentences: the verdicts, what qualifies them, and how the runs were made."""

import math
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rankpool.config.settings import as_flags, value_text
from rankpool.studies.analysis import Analysis
from rankpool.studies.plan import seeds_text
from rankpool.studies.report.numbers import p_text, unit_of, words
from rankpool.studies.statistics import MOST_SEEDS, Comparison

CAVEATS = {
    "correction": "The interval excludes zero, but unlike the verdict it is not corrected for the "
    "number of comparisons, or for seeds being added after a look at the results.",
    "divergence": "The one that is ahead diverged on other seeds, which the interval leaves out.",
}


def verdicts(analysis: Analysis) -> list[str]:
    return [
        f"{arm} was tested on other data than {analysis.baseline}, so there is no verdict."
        if arm in analysis.apart
        else _verdict(arm, analysis.baseline, test, analysis.measure)
        for arm, test in analysis.verdicts.items()
    ]


def _verdict(arm: str, baseline: str, test: Comparison, measure: str) -> str:
    count, unit = len(test.differences), unit_of(measure)
    lead = unit.text(test.diff, "+") + unit.steps
    lead += "" if measure == "accuracy" else f" in {words(measure)}"
    pair = f"{arm} against {baseline}"
    if not test.verdict:
        found = f"{lead} on one seed" if count else "no seed has a test score for both"
        return f"{pair}: {found}. A verdict needs two seeds or more."
    if not any(test.differences):
        return f"{pair} is inconclusive: equal {words(measure)} on each of {count} seeds."
    p = p_text(test.p_adjusted)
    interval = "" if test.has_no_spread else f"95% interval {unit.interval(test)}, "
    seeds = f"{count} seeds" + (f", look {test.look}" if test.look > 1 else "")
    evidence = f"{lead} ({interval}corrected p {p if '<' in p else f'= {p}'}, {seeds})."
    if test.verdict != "inconclusive":
        parts = [f"{arm} is {test.verdict} than {baseline}: {evidence}", _ruled_out(test, measure)]
    else:
        opening = f"{pair} is inconclusive: {evidence}"
        parts = [opening, CAVEATS.get(test.caveat, ""), _ruled_out(test, measure), _outlook(test)]
    return " ".join(filter(None, parts))


def _ruled_out(test: Comparison, measure: str) -> str:
    if math.isnan(test.bound_low):
        return ""
    # No accuracy can change by more than 1.
    unit, (up, most) = unit_of(measure), ("rise", math.inf) if measure == "loss" else ("gain", 1)
    # Without a verdict there is a bound on each side of zero; with one, only the far bound is news.
    limits = [
        f"a {change} of more than {unit.text(sign * bound)}{unit.steps}"
        for change, sign, bound in [(up, 1, test.bound_high), ("drop", -1, test.bound_low)]
        if (test.verdict == "inconclusive" or sign * test.diff > 0) and sign * bound < most
    ]
    return f"The data rules out {' and '.join(limits) or 'nothing yet'}."


def _outlook(test: Comparison) -> str:
    if math.isnan(test.seeds_needed):
        return ""
    if math.isinf(test.seeds_needed):
        return f"Even {MOST_SEEDS} seeds are unlikely to settle a difference this small."
    return f"About {test.seeds_needed} seeds in all would settle a difference of this size."


def cautions(family: Sequence[Analysis]) -> list[str]:
    """What a reader must know before trusting the verdicts."""
    places: dict[str, list[str]] = {}
    for analysis in family:
        for note in _cautions(analysis):
            places.setdefault(note, []).append(analysis.experiment)
    notes = [
        note if len(names) == len(family) else f"{', '.join(names)}: {note}"
        for note, names in places.items()
    ]
    return list(filter(None, [family[0].study.plan.note, *notes]))


def _cautions(analysis: Analysis) -> list[str]:
    notes = [shortening(analysis), *_lost_runs(analysis)]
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
        for arm, test in analysis.verdicts.items()
        if test.has_no_spread and test.diff
    ]
    for what, path in [
        ("test set sizes", ("test", "count")),
        ("devices", ("hardware", "device")),
        ("versions of rankpool", ("versions", "rankpool")),
        ("versions of torch", ("versions", "torch")),
    ]:
        if len(values := recorded(analysis, *path)) > 1:
            notes.append(f"The runs had different {what}: {', '.join(values)}.")
    return list(filter(None, notes))


def shortening(analysis: Analysis) -> str:
    notes = []
    for group in analysis.chosen.values():
        epochs = group.settings.get("trainer.max_epochs")
        full = analysis.study.full_epochs.get(group.cell.series)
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
                yield f"{replace(group.cell, experiment='').label}: {done}; {'; '.join(lost)}."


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
    names = _distinct(analysis.experiment or group.settings.get("name") for group in groups)
    epochs = _distinct(group.settings.get("trainer.max_epochs") for group in groups)
    length = f", {' or '.join(epochs)} epochs" if epochs else ""
    return (
        (", ".join(names) or analysis.name) + length + " (shortened)" * bool(shortening(analysis))
    )


def by_name(texts: Mapping[str, str]) -> str:
    """The one text that all have, or else each with the names that have it."""
    names: dict[str, list[str]] = {}
    for name, text in texts.items():
        names.setdefault(text, []).append(name)
    if len(names) < 2:
        return next(iter(names), "")
    return "; ".join(f"{text or 'none'} [{', '.join(own)}]" for text, own in names.items())


def provenance(analysis: Analysis) -> list[tuple[str, str]]:
    """What it takes to repeat the runs, as (name, text) rows."""
    plan, records = analysis.study.plan, analysis.records
    versions = [
        f"{package} {' or '.join(recorded(analysis, 'versions', package))}"
        for package in ("rankpool", "torch", "lightning", "python")
        if recorded(analysis, "versions", package)
    ]
    shared = [*as_flags(plan.shared_settings(analysis.experiment)), *as_flags(plan.flags)]
    rows = [
        ("Flags of every run", shlex.join(shared)),
        *(
            (f"Arm {arm}", shlex.join(as_flags(group.cell.overrides | group.cell.grid)))
            for arm, group in analysis.chosen.items()
        ),
        ("Device", ", ".join(recorded(analysis, "hardware", "device"))),
        ("CPU threads of each run", ", ".join(recorded(analysis, "hardware", "threads"))),
        ("Precision", ", ".join(_distinct(r.result.get("precision") for r in records))),
        ("Versions", ", ".join(versions)),
        ("Commit", ", ".join(_distinct(r.result.get("git_commit") for r in records))),
    ]
    return [row for row in rows if row[1]]


def recorded(analysis: Analysis, section: str, key: str) -> list[str]:
    return _distinct(record.result.get(section, {}).get(key) for record in analysis.records)


def _distinct(values: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(value_text(value) for value in values if value is not None))
