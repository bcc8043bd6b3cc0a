"""Writing every figure that a study has data for, as PNG and PDF."""

import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from matplotlib import style

from rankpool.files import replacing
from rankpool.plotting import STYLE
from rankpool.studies.analysis import Analysis
from rankpool.studies.report import score_figures, weight_figures
from rankpool.studies.report.drawing import Drawn

DPI = 200


@dataclass
class Picture:
    png: bytes
    inches: float
    caption: str


def write_figures(analysis: Analysis, folder: Path) -> dict[str, Picture]:
    painters: dict[str, Callable[[Analysis], Drawn | None]] = {
        "differences": score_figures.differences,
        "pretrained": score_figures.gains,
        "curves": score_figures.curves,
        "shifts": score_figures.shifts,
        "cost": score_figures.cost,
        "trajectories": weight_figures.trajectories,
        "final_weights": weight_figures.final_weights,
        "positions": weight_figures.positions,
    }
    for key in analysis.grid_keys:
        painters["grid_" + re.sub(r"\W+", "_", key)] = partial(score_figures.grid, key=key)
    pictures = {}
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the tables have the name
        for name, paint in painters.items():
            if drawn := paint(analysis):
                pictures[name] = _save(drawn, folder / name)
            else:  # an earlier report's figure would be out of date
                for suffix in (".png", ".pdf"):
                    (folder / name).with_suffix(suffix).unlink(missing_ok=True)
    return pictures


def _save(drawn: Drawn, stem: Path) -> Picture:
    png = io.BytesIO()
    drawn.figure.savefig(png, format="png", dpi=DPI)
    with replacing(stem.with_suffix(".png")) as file:
        file.write(png.getvalue())
    drawn.figure.set_layout_engine("none")  # it is laid out, which is half of the time to save
    with replacing(stem.with_suffix(".pdf")) as file:
        drawn.figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return Picture(png.getvalue(), drawn.figure.get_figwidth(), drawn.caption)
