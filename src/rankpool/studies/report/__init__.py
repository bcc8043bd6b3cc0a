"""A study's CSV files, tables, figures and page, made from its run folders alone."""

from pathlib import Path

from rankpool.files import write_records, write_text
from rankpool.studies.analysis import Analysis
from rankpool.studies.report import prose
from rankpool.studies.report.figures import write_figures
from rankpool.studies.report.markup import as_latex, as_markdown, as_text
from rankpool.studies.report.page import render_page
from rankpool.studies.report.records import run_records, summary_records
from rankpool.studies.report.tables import paper_tables


def write_report(analysis: Analysis, out: Path) -> None:
    write_records(out / "runs.csv", run_records(analysis))
    write_records(out / "summary.csv", summary_records(analysis))
    tables = paper_tables(analysis)
    write_text(out / "table.md", as_markdown(list(tables.values())))
    write_text(out / "table.tex", as_latex(list(tables.values())))
    pictures = write_figures(analysis, out / "figures")
    write_text(out / "report.html", render_page(analysis, tables, pictures))


def summary_text(analysis: Analysis, out: Path) -> str:
    """What a command prints when it ends."""
    parts = [
        as_text(next(iter(paper_tables(analysis).values()))),
        "\n".join(prose.verdicts(analysis)),
        "\n".join(prose.cautions(analysis)),
        f"Report: {out / 'report.html'}",
    ]
    return "\n\n".join(filter(None, parts))
