"""The published results follow from the committed runs, and were chosen without test data."""

import re
import runpy
from pathlib import Path

import pandas as pd
import pytest

from rankpool.config.files import shipped_names
from rankpool.config.settings import as_flags
from rankpool.pooling import list_pools
from rankpool.studies.folder import differences
from rankpool.studies.study_file import create_plan
from tests.helpers import resolved

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs/results"
PAGE = (ROOT / "docs/results.md").read_text(encoding="utf-8")
TABLE = re.compile(r"<!-- [\w ]+ -->\n.*?<!-- end -->", re.DOTALL)
FIGURE = re.compile(r"[+\N{MINUS SIGN}]?\d+\.\d{2,}\b(?!\.\d)")  # not a version
SEARCHED = [name.removesuffix("_tuned") for name in shipped_names() if name.endswith("_tuned")]


def runs(study):
    return pd.read_csv(RESULTS / study / "runs.csv")


def test_the_tables_are_those_of_the_committed_runs():
    script = runpy.run_path(str(ROOT / "scripts/write_results.py"))
    assert len(TABLE.findall(PAGE)) == len(script["TABLES"])
    assert script["filled"](PAGE) == PAGE, "Run scripts/write_results.py"


def section(text, heading):
    return re.search(rf"^## {heading}\n(.*?)^## ", text, re.DOTALL | re.MULTILINE)[1]


# The table, column and row of each figure that the page's prose quotes, in its order.
QUOTED = [
    ("finetune gains", "gain", "awp_exact_max"),
    ("finetune gains", "gain", "awp"),
    ("finetune gains", "the paper's gain", "awp_exact_max"),
    ("finetune", "minus max", "awp"),
    ("fashion", "the paper, minus max", "awp"),
    ("tuned finetune", "minus max", "awp_tuned"),
    ("finetune", "minus max", "awp"),
    ("tuned finetune gains", "gain", "awp_tuned"),
    ("tuned small", "minus max", "awp_tuned"),
    ("fashion", "the paper, minus max", "awp"),
]


def test_the_prose_quotes_each_figure_from_its_own_cell():
    tables = runpy.run_path(str(ROOT / "scripts/write_results.py"))["TABLES"]

    def figures(table, column, row):
        return FIGURE.findall(tables[table]()[column][row])

    prose = TABLE.sub("", PAGE)
    prose = re.sub(r"```.*?```|`.*?`", "", prose, flags=re.DOTALL)
    assert FIGURE.findall(prose) == [figures(*cell)[0] for cell in QUOTED]
    readme = section((ROOT / "README.md").read_text(encoding="utf-8"), "Results")
    assert FIGURE.findall(readme) == figures("finetune", "minus max", "awp")


@pytest.mark.parametrize("study", sorted(p.name for p in RESULTS.iterdir() if p.is_dir()))
def test_the_runs_are_those_of_a_shipped_study(study):
    table = runs(study)
    assert set(table.arm) - {"idea"} == {cell.arm for cell in create_plan(study).cells}
    assert set(table.status) <= {"finished", "diverged"}


@pytest.mark.parametrize("name", SEARCHED)
def test_a_tuned_experiment_is_its_searchs_winner_and_nothing_more(name):
    searched, scored = runs(f"search_{name}"), runs(f"tuned_{name}")
    assert searched.test_accuracy.isna().all()
    assert not set(searched.seed) & set(scored.seed)
    grid = list(create_plan(f"search_{name}").cells[-1].grid)
    winner = dict(zip(grid, searched.groupby(grid).val_accuracy.mean().idxmax(), strict=True))
    expected = resolved(f"--config={name}", *as_flags({k: str(v) for k, v in winner.items()}))
    assert differences(expected.flat, resolved(f"--config={name}_tuned").flat) == {}


def test_the_walk_through_shows_the_committed_table():
    table = (RESULTS / "benchmark/table.md").read_text(encoding="utf-8").split("\n\n")[1]
    assert table in (ROOT / "docs/new-method.md").read_text(encoding="utf-8")


def test_the_ranking_has_every_method():
    assert sorted(set(runs("registry_fashion_mnist_small").arm)) == list_pools()
