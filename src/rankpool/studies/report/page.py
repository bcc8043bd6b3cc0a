"""The report as one HTML file that needs no other."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined

from rankpool.studies.analysis import Analysis
from rankpool.studies.report import prose
from rankpool.studies.report.figures import Picture
from rankpool.studies.report.tables import Table, run_table


def render_page(analysis: Analysis, tables: dict[str, Table], pictures: dict[str, Picture]) -> str:
    def present(*names: str) -> list[Table | Picture]:
        known = {f"table {k}": v for k, v in tables.items()} | dict[str, Table | Picture](pictures)
        return [known[name] for name in names if name in known]

    grids = [name for name in pictures if name.startswith("grid_")]
    sections = {
        "Accuracy and loss": present("table accuracy", "table loss", "differences"),
        "Gain over the pretrained network": present("table pretrained", "pretrained"),
        "Choice of settings": present("table chosen", *grids, "table grid"),
        "Training": present("curves"),
        "What the pooling learned": present(
            "table positions", "positions", "final_weights", "trajectories"
        ),
        "Tolerance of shifts": present("table shifts", "shifts"),
        "Cost": present("table cost", "cost"),
    }
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.tests["table"] = lambda item: isinstance(item, Table)
    tests = analysis.accuracy.values()
    return environment.get_template("page.html.jinja").render(
        title=analysis.study.plan.name,
        setting=prose.setting(analysis),
        arms=list(analysis.chosen),
        verdicts=zip((test.verdict for test in tests), prose.verdicts(analysis), strict=True),
        cautions=prose.cautions(analysis),
        sections={title: items for title, items in sections.items() if items},
        method=prose.method(analysis),
        runs=run_table(analysis),
    )
