"""A study as its user gets it: two tables, and its report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from rankpool.files import write_frame
from rankpool.studies.analysis import Analysis, Group
from rankpool.studies.folder import Run
from rankpool.studies.statistics import Comparison, mean_and_sd

_CORRECTED = ("look", "p_adjusted", "bound_low", "bound_high", "caveat")


def load_study(folder: str | Path, baseline: str | None = None) -> "StudyResults":
    """Read a study's run folders as they are now. It need not have ended, nor have checkpoints."""
    return StudyResults(Path(folder).expanduser(), baseline)


class StudyResults:
    """What `study` and `load_study` return. Figures are unrounded; accuracies run from 0 to 1.

    Attributes:
        runs: The rows of `runs.csv`: one for every run, finished or not.
        summary: Those of `summary.csv`: one for each arm.
        asked: The runs that the latest command asked for.
    """

    def __init__(self, path: Path, baseline: str | None = None, asked: Sequence[Run] = ()) -> None:
        self.path, self.asked, self.analysis = path, asked, Analysis(path, baseline)
        self.runs, self.summary = self.analysis.runs, _summary(self.analysis)

    def report(self, out: str | Path | None = None) -> "StudyResults":
        """Write the page, tables and figures, by default into the study, and print the verdicts."""
        from rankpool.studies.report import write_report

        out = Path(out or self.path).expanduser()
        write_frame(out / "runs.csv", self.runs)
        write_frame(out / "summary.csv", self.summary)
        print(f"\n{write_report(self.analysis, out)}", flush=True)
        return self


def _summary(analysis: Analysis) -> pd.DataFrame:
    """Columns without a prefix are about test accuracy."""
    gains = {
        "gain_": analysis.against_pretrained("test_accuracy"),
        "loss_gain_": analysis.against_pretrained("test_loss"),
    }
    rows = []
    for arm, group in analysis.chosen.items():
        row = {"arm": arm, "n": len(group.values("test_accuracy"))}
        row |= _columns("", group, "test_accuracy", analysis.accuracy.get(arm))
        row |= _columns("loss_", group, "test_loss", analysis.loss.get(arm))
        for prefix, by_arm in gains.items():
            if gain := by_arm.get(arm):
                figures = {"mean": gain.diff, "ci_low": gain.low, "ci_high": gain.high}
                row |= {prefix + key: value for key, value in figures.items()}
        row |= {status: group.count(status) for status in ("diverged", "failed", "unfinished")}
        row |= analysis.grid_values(group.cell)
        for prefix, by_arm in {"": analysis.accuracy, "loss_": analysis.loss}.items():
            test = by_arm.get(arm, Comparison(()))
            row |= {prefix + name: getattr(test, name) for name in _CORRECTED}
        rows.append(row)
    return pd.DataFrame(rows)


def _columns(prefix: str, group: Group, name: str, test: Comparison | None) -> dict[str, Any]:
    test = test or Comparison((), verdict="baseline")
    names = ("mean", "sd", "diff", "ci_low", "ci_high", "p_holm", "verdict", "seeds_needed")
    figures = (*mean_and_sd(group.values(name)), test.diff, test.low, test.high, test.p_holm)
    return dict(
        zip((prefix + n for n in names), (*figures, test.verdict, test.seeds_needed), strict=True)
    )
