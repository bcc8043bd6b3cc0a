"""A study as its user gets it: two tables, and its report."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from rankpool.files import write_frame
from rankpool.studies.analysis import Analysis, analyse
from rankpool.studies.folder import Run
from rankpool.studies.ranking import ranking
from rankpool.studies.records import Group
from rankpool.studies.statistics import Comparison, mean_and_sd

_CORRECTED = ("look", "p_adjusted", "bound_low", "bound_high", "caveat")


def load_study(
    folder: str | Path, baseline: str | None = None, judge_by: str | None = None
) -> "StudyResults":
    """Read a study's run folders as they are now. It need not have ended, nor have checkpoints."""
    return StudyResults(Path(folder).expanduser(), baseline, judge_by)


class StudyResults:
    """What `study` and `load_study` return. Figures are unrounded; accuracies run from 0 to 1.

    Attributes:
        runs: The rows of `runs.csv`: one for every run, finished or not.
        summary: Those of `summary.csv`: one for each arm on each experiment.
        asked: The runs that the latest command asked for.
    """

    def __init__(
        self,
        path: Path,
        baseline: str | None = None,
        judge_by: str | None = None,
        asked: Sequence[Run] = (),
    ) -> None:
        self.path, self.asked, self.family = path, asked, analyse(path, baseline, judge_by)
        self.runs = pd.concat([analysis.runs for analysis in self.family], ignore_index=True)
        self.summary = pd.DataFrame(row for analysis in self.family for row in _summary(analysis))
        if self.family[0].experiment:
            self.summary = self.summary.join(ranking(self.family), on="arm")
        else:  # where it tells no rows apart, it goes last
            for table in (self.runs, self.summary):
                table["experiment"] = table.pop("experiment")

    def report(self, out: str | Path | None = None) -> "StudyResults":
        """Write the page, tables and figures, by default into the study, and print the verdicts."""
        from rankpool.studies.report import write_report

        out = Path(out or self.path).expanduser()
        write_frame(out / "runs.csv", self.runs)
        write_frame(out / "summary.csv", self.summary)
        print(f"\n{write_report(self.family, out)}", flush=True)
        return self


def _summary(analysis: Analysis) -> Iterator[dict[str, Any]]:
    """Columns without a prefix are about the test score that the experiment is judged by."""
    names = {"": f"test_{analysis.measure}", "loss_": "test_loss"}
    if analysis.measure != "accuracy":
        names["accuracy_"] = "test_accuracy"
    tests = {prefix: analysis.against_baseline(name) for prefix, name in names.items()}
    tests[""] = analysis.verdicts
    gains = {f"{prefix}gain_": analysis.against_pretrained(name) for prefix, name in names.items()}
    for arm, group in analysis.chosen.items():
        row = {"experiment": analysis.name, "arm": arm, "n": len(group.values(names[""]))}
        for prefix, name in names.items():
            row |= _columns(prefix, group, name, tests[prefix].get(arm))
        for prefix, by_arm in gains.items():
            if gain := by_arm.get(arm):
                figures = {"mean": gain.diff, "ci_low": gain.low, "ci_high": gain.high}
                row |= {prefix + key: value for key, value in figures.items()}
        row |= {status: group.count(status) for status in ("diverged", "failed", "unfinished")}
        row |= analysis.grid_values(group.cell)
        for prefix, by_arm in tests.items():
            test = by_arm.get(arm, Comparison(()))
            row |= {prefix + name: getattr(test, name) for name in _CORRECTED}
        yield row | {"measure": analysis.measure}


def _columns(prefix: str, group: Group, name: str, test: Comparison | None) -> dict[str, Any]:
    test = test or Comparison((), verdict="baseline")
    names = ("mean", "sd", "diff", "ci_low", "ci_high", "p_holm", "verdict", "seeds_needed")
    figures = (*mean_and_sd(group.values(name)), test.diff, test.low, test.high, test.p_holm)
    return dict(
        zip((prefix + n for n in names), (*figures, test.verdict, test.seeds_needed), strict=True)
    )
