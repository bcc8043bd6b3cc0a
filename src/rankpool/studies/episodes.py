"""Testing few-shot runs again, at other numbers of ways and shots."""

import itertools
import math
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console
from rich.progress import track

from rankpool.checks import check_count
from rankpool.config.files import read_yaml
from rankpool.config.settings import FREE_SETTINGS, Settings, as_flags, flatten
from rankpool.errors import InputError
from rankpool.files import write_frame
from rankpool.run_folder import RunFolder, timestamp
from rankpool.runs.evaluate import Evaluation
from rankpool.runs.process import run_conditions
from rankpool.studies.analysis import analyse
from rankpool.studies.report.markup import Table, as_text, write_tables
from rankpool.studies.report.numbers import PERCENT
from rankpool.studies.statistics import mean_and_margin

# The columns that name a run, and its folder.
Source = tuple[dict[str, Any], RunFolder]
_ROW, _COLUMN = ["experiment", "arm"], ["ways", "shots"]
_SHAPE = {"data.n_way", "data.n_shot", "data.n_query"}
_CHOSEN_HERE = {"data.n_way": "--ways", "data.n_shot": "--shots", "ckpt_path": "--run"}


def episode_table(
    path: Path,
    ways: Sequence[int],
    shots: Sequence[int],
    settings: Settings,
    out: str | Path | None,
) -> pd.DataFrame:
    """What `rankpool.episodes` does."""
    settings, is_study = flatten(settings), (path / "study.json").exists()
    for key in settings.keys() & _CHOSEN_HERE.keys():
        raise InputError(f"In place of {key}, give {_CHOSEN_HERE[key]}.")
    shapes = {(check_count("ways", w), check_count("shots", s)) for w in ways for s in shots}
    if not shapes:
        raise InputError("Give at least one number of ways and one of shots.")
    sources = _of_study(path) if is_study else [_of_run(RunFolder.existing(path))]
    sources = [source for source in sources if _SHAPE.issubset(_saved(source[1]))]
    if not sources:
        raise InputError(f"{path} has no finished few-shot run.")
    # The largest episodes come first, so that data too small for them is refused at once.
    work = list(itertools.product(sorted(shapes, reverse=True), sources))
    console = Console(stderr=True)
    with run_conditions():
        scores = pd.DataFrame(
            names | _score(folder, *shape, settings)
            for shape, (names, folder) in track(
                work, "Testing", console=console, transient=True, disable=not console.is_terminal
            )
        ).sort_values(_COLUMN, kind="stable")
    summary = pd.DataFrame(_summary(scores, is_study))
    table = _table(summary, is_study, settings)
    print(f"{as_text(table)}\n{table.caption}", flush=True)
    out = Path(out).expanduser() if out else path / "episodes" / timestamp()
    write_frame(out / "episodes.csv", summary)
    write_frame(out / "episode_runs.csv", scores)
    write_tables(out / "episodes", [table])
    print(f"Files: {out}")
    return summary


def _saved(folder: RunFolder) -> Settings:
    return flatten(read_yaml(folder.config))


def _of_run(folder: RunFolder) -> Source:
    saved = _saved(folder)
    names = {"experiment": "name", "arm": "model.pool", "seed": "seed_everything"}
    return {name: saved.get(key, "") for name, key in names.items()}, folder


def _of_study(path: Path) -> list[Source]:
    """The finished runs at each arm's chosen grid values."""
    return [
        ({"experiment": analysis.name, "arm": arm, "seed": record.run.seed}, record.run.folder)
        for analysis in analyse(path)
        for arm, group in analysis.chosen.items()
        for record in group.finished
    ]


def _score(folder: RunFolder, ways: int, shots: int, settings: Settings) -> dict[str, Any]:
    saved = _saved(folder)
    # As many queries of each class as the run had: its own shape then gives its own score.
    queries = math.ceil(saved["data.n_query"] * ways / saved["data.n_way"])
    own = {"data.n_way": ways, "data.n_shot": shots, "data.n_query": queries}
    own |= {"trainer.enable_progress_bar": False} | settings
    try:
        scores = Evaluation(folder, "test", own.pop("config", None), own).scores or {}
    except InputError as error:
        raise InputError(f"{folder.path}, {ways}-way {shots}-shot: {error}") from None
    shape = {"ways": ways, "shots": shots, "queries": int(own["data.n_query"])}
    return shape | {key: scores[key] for key in ("episodes", "accuracy", "accuracy_ci95", "loss")}


def _summary(scores: pd.DataFrame, is_study: bool) -> Iterator[dict[str, Any]]:
    for place, runs in scores.groupby(_ROW + _COLUMN, sort=False):
        mean, margin = mean_and_margin(list(runs.accuracy))
        margin = margin if is_study else runs.accuracy_ci95.item()
        yield dict(zip(_ROW + _COLUMN, place, strict=True)) | {
            "accuracy": mean,
            "ci_low": mean - margin,
            "ci_high": mean + margin,
            "interval_over": "seeds" if is_study else "episodes",
            "seeds": len(runs),
            "episodes": runs.episodes.min(),
        }


def _table(summary: pd.DataFrame, is_study: bool, settings: Settings) -> Table:
    rows = [
        [
            *map(str, place),
            str(own.seeds.min()) * is_study,
            *(
                " ± ".join(filter(None, map(PERCENT.text, (mean, high - mean))))
                for mean, high in zip(own.accuracy, own.ci_high, strict=True)
            ),
        ]
        for place, own in summary.groupby(_ROW, sort=False)
    ]
    shapes = summary[_COLUMN].drop_duplicates().to_numpy()
    interval = "t interval over seeds" if is_study else "interval over episodes, for one seed"
    counts = " or ".join(f"{count:,}" for count in summary.episodes.unique())
    caption = (
        f"Test accuracy (%) on {counts} episodes, ± half the 95% {interval}. Each network was "
        "trained once, and is tested in every column."
    )
    if said := {k: v for k, v in settings.items() if not k.startswith(FREE_SETTINGS)}:
        caption += f" Tested with {shlex.join(as_flags(said))}."
    header = ["Experiment", "Arm", "Seeds", *(f"{w}-way {s}-shot" for w, s in shapes)]
    return Table(caption, header, rows)
