"""A study's tables, figures and page, made from its run folders alone."""

from collections.abc import Sequence
from pathlib import Path

from rankpool.files import write_text
from rankpool.studies.analysis import Analysis
from rankpool.studies.plan import folder_name
from rankpool.studies.report import prose
from rankpool.studies.report.figures import write_figures
from rankpool.studies.report.markup import as_text, write_tables
from rankpool.studies.report.page import Part, render_page
from rankpool.studies.report.recipe import recipe_table
from rankpool.studies.report.tables import leading_table, paper_tables


def write_report(family: Sequence[Analysis], out: Path) -> str:
    """Return what a command prints when it ends."""
    leading = [leading_table(family)] if family[0].experiment else []
    parts = [Part(analysis, paper_tables(analysis), recipe_table(analysis)) for analysis in family]
    tables = [table for part in parts for table in (*part.tables.values(), part.recipe)]
    write_tables(out / "table", [*leading, *tables])
    for part in parts:
        folder = out / "figures" / folder_name(part.analysis.experiment)
        part.pictures = write_figures(part.analysis, folder)
    write_text(page := out / "report.html", render_page(leading, parts))

    texts = [
        f"{p.analysis.experiment}\n{as_text(next(iter(p.tables.values())))}".lstrip() for p in parts
    ]
    texts += [f"{as_text(table)}\n{table.caption}" for table in leading] or [
        "\n".join(prose.verdicts(family[0]))
    ]
    return "\n\n".join(filter(None, [*texts, "\n".join(prose.cautions(family)), f"Report: {page}"]))
