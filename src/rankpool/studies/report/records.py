"""The rows of `runs.csv` and `summary.csv`. Figures are unrounded; accuracies run from 0 to 1."""

import math
from typing import Any

from rankpool.studies.analysis import Analysis, Group, Record
from rankpool.studies.plan import value_text
from rankpool.studies.statistics import Comparison, mean_and_sd

SHIFT_FIGURES = [f"shift{n}_{kind}" for n in (1, 2) for kind in ("accuracy", "consistency")]
_FIRST = ("val.accuracy", "test.accuracy", "test.loss")
_WHERE_KNOWN = (
    *("val.loss", "pretrained.test.accuracy", "pretrained.test.loss"),
    *(f"test.{name}" for name in SHIFT_FIGURES),
    *("best_epoch", "epochs", "parameters", "epoch_seconds"),
)


def run_records(analysis: Analysis) -> list[dict[str, Any]]:
    """A row for every run, finished or not. `chosen` marks those that the summary uses."""
    records = analysis.records
    extra = [name for name in _WHERE_KNOWN if any(math.isfinite(r.figure(name)) for r in records)]
    grid_keys = analysis.grid_keys

    def row(record: Record) -> dict[str, Any]:
        run, positions = record.run, record.result.get("rank_positions", {})
        return (
            {"arm": run.cell.arm, "seed": run.seed}
            | {name.replace(".", "_"): record.figure(name) for name in _FIRST}
            | _grid_values(run.cell.grid, grid_keys)
            | {"status": record.status, "chosen": analysis.chosen[run.cell.arm].cell is run.cell}
            | {name.removeprefix("test.").replace(".", "_"): record.figure(name) for name in extra}
            | {"folder": run.folder.path.relative_to(run.study).as_posix(), "error": run.error()}
            | {f"position/{layer}": position for layer, position in positions.items()}
        )

    return [_without_nan(row(record)) for record in records]


def summary_records(analysis: Analysis) -> list[dict[str, Any]]:
    """A row for each arm. Columns without a prefix are about test accuracy."""
    gains = {
        "gain_": analysis.against_pretrained("test.accuracy"),
        "loss_gain_": analysis.against_pretrained("test.loss"),
    }
    rows = []
    for arm, group in analysis.chosen.items():
        row = {"arm": arm, "n": len(group.values("test.accuracy"))}
        row |= _columns(group, "test.accuracy", analysis.accuracy.get(arm))
        loss = _columns(group, "test.loss", analysis.loss.get(arm))
        row |= {f"loss_{key}": value for key, value in loss.items()}
        for prefix, by_arm in gains.items():
            if gain := by_arm.get(arm):
                figures = {"mean": gain.diff, "ci_low": gain.low, "ci_high": gain.high}
                row |= {prefix + key: value for key, value in figures.items()}
        row |= {status: group.count(status) for status in ("diverged", "failed", "unfinished")}
        rows.append(_without_nan(row | _grid_values(group.cell.grid, analysis.grid_keys)))
    return rows


def _columns(group: Group, name: str, comparison: Comparison | None) -> dict[str, Any]:
    mean, sd = mean_and_sd(group.values(name))
    test = comparison or Comparison((), verdict="baseline")
    return {
        "mean": mean,
        "sd": sd,
        "diff": test.diff,
        "ci_low": test.low,
        "ci_high": test.high,
        "p_holm": test.p_holm,
        "verdict": test.verdict,
        "seeds_needed": test.seeds_needed,
    }


def _grid_values(grid: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    cells = {k: v if isinstance(v, int | float) else value_text(v) for k, v in grid.items()}
    return {key: cells.get(key) for key in keys}


def _without_nan(row: dict[str, Any]) -> dict[str, Any]:
    return {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in row.items()}
