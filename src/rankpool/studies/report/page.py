"""The report as one HTML file that needs no other."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field

from jinja2 import Environment, PackageLoader, StrictUndefined

from rankpool.studies.analysis import Analysis
from rankpool.studies.report import prose
from rankpool.studies.report.figures import Picture
from rankpool.studies.report.markup import Strong, Table
from rankpool.studies.report.tables import run_table


@dataclass
class Part:
    """What the report shows of one experiment."""

    analysis: Analysis
    tables: dict[str, Table]
    recipe: Table
    pictures: dict[str, Picture] = field(default_factory=dict)

    def verdicts(self) -> list[tuple[str, str]]:
        kinds = (test.verdict for test in self.analysis.verdicts.values())
        return list(zip(kinds, prose.verdicts(self.analysis), strict=True))

    def sections(self) -> dict[str, list[Table | Picture]]:
        known: dict[str, Table | Picture] = {f"table {k}": v for k, v in self.tables.items()}
        known |= self.pictures
        grids = [name for name in self.pictures if name.startswith("grid_")]
        sections = {
            "Accuracy and loss": [*(f"table {m}" for m in self.analysis.measures), "differences"],
            "Gain over the pretrained network": ["table pretrained", "pretrained"],
            "Choice of settings": ["table chosen", *grids, "table grid"],
            "Training": ["curves"],
            "What the pooling learned": [
                *("table positions", "positions", "final_weights", "trajectories")
            ],
            "Tolerance of shifts": ["table shifts", "shifts"],
            "Cost": ["table cost", "cost"],
        }
        return {
            title: items
            for title, names in sections.items()
            if (items := [known[name] for name in names if name in known])
        }


def render_page(leading: Sequence[Table], parts: Sequence[Part]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.tests["table"] = lambda item: isinstance(item, Table)
    environment.tests["strong"] = lambda cell: isinstance(cell, Strong)
    family = [part.analysis for part in parts]
    return environment.get_template("page.html.jinja").render(
        plan=family[0].study.plan,
        settings=map(prose.setting, family),
        leading=leading,
        cautions=prose.cautions(family),
        parts=parts,
        provenance=prose.provenance,
        run_table=run_table,
    )
