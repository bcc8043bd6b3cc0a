"""A study's tables, figures and page, made from its run folders alone."""

from pathlib import Path

from rankpool.files import write_text
from rankpool.studies.analysis import Analysis
from rankpool.studies.report import prose
from rankpool.studies.report.figures import write_figures
from rankpool.studies.report.markup import as_latex, as_markdown, as_text
from rankpool.studies.report.page import render_page
from rankpool.studies.report.tables import paper_tables


def write_report(analysis: Analysis, out: Path) -> str:
    """Return what a command prints when it ends."""
    tables, page = paper_tables(analysis), out / "report.html"
    write_text(out / "table.md", as_markdown(list(tables.values())))
    write_text(out / "table.tex", as_latex(list(tables.values())))
    write_text(page, render_page(analysis, tables, write_figures(analysis, out / "figures")))
    sentences = ("\n".join(write(analysis)) for write in (prose.verdicts, prose.cautions))
    parts = [as_text(next(iter(tables.values()))), *sentences, f"Report: {page}"]
    return "\n\n".join(filter(None, parts))
