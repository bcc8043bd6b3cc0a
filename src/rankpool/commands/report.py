"""`rankpool report`."""

import argparse
from pathlib import Path


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rankpool report",
        description="Write a study's page, tables, CSV files and figures from its run folders. "
        "The study need not have ended, and its checkpoints are not read.",
        allow_abbrev=False,
    )
    parser.add_argument("study", type=Path, help="the folder of a study or a sweep")
    parser.add_argument("--baseline", help="the arm to compare with; by default the study's first")
    parser.add_argument("--out", type=Path, help="where to write; by default the study's folder")
    options = parser.parse_args(args)
    from rankpool.studies.analysis import Analysis
    from rankpool.studies.report import summary_text, write_report

    analysis = Analysis(options.study.expanduser(), options.baseline)
    out = (options.out or options.study).expanduser()
    write_report(analysis, out)
    print(summary_text(analysis, out))
