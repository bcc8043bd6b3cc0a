"""The published results follow from the committed runs, and were chosen without test data."""

import re
import runpy
from pathlib import Path

import pandas as pd
import pytest

from rankpool import AWPool2d, parameter_groups
from rankpool.config.settings import as_flags
from rankpool.pooling import list_pools
from rankpool.studies.folder import differences
from rankpool.studies.report.markup import Strong
from rankpool.studies.study_file import create_plan
from tests.helpers import resolved

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs/results"
PAGE = (ROOT / "docs/results.md").read_text(encoding="utf-8")
TABLE = re.compile(r"<!-- [\w ]+ -->\n.*?<!-- end -->", re.DOTALL)
FIGURE = re.compile(r"[+\N{MINUS SIGN}]?\d+\.\d{2,}\b(?!\.\d)")  # not a version
INTERVAL = re.compile(r"(\*\*)?([+\N{MINUS SIGN}][\d.]+ \[.*?\])")
SCRIPT = runpy.run_path(str(ROOT / "scripts/write_results.py"))


def runs(study):
    return pd.read_csv(RESULTS / study / "runs.csv")


def test_the_tables_are_those_of_the_committed_runs():
    assert len(TABLE.findall(PAGE)) == len(SCRIPT["TABLES"])
    assert SCRIPT["filled"](PAGE) == PAGE, "Run scripts/write_results.py"


def section(text, heading):
    return re.search(rf"^## {heading}\n(.*?)^## ", text, re.DOTALL | re.MULTILINE)[1]


# The table, column and row of each figure of ours that the opening table quotes, in its order.
OPENING = [
    ("finetune gains", "gain", "awp"),
    ("finetune", "minus max", "awp"),
    ("fashion", "minus max", "awp"),
    ("omniglot", "minus max", "awp"),
    ("resnet", "minus original", "dense_awp"),
    ("resnet", "minus dense_max", "dense_awp"),
]
README = [
    ("finetune", "minus max", "awp"),
    ("default accuracy", "awp minus avg", "Few-shot"),
    ("fashion", "minus avg", "awp_default"),
]


def test_the_prose_quotes_each_figure_from_its_own_cell():
    def cells(places):
        return [SCRIPT["TABLES"][table]()[column][row] for table, column, row in places]

    quoted = INTERVAL.findall(TABLE.sub("", PAGE))
    assert [text for _, text in quoted] == cells(OPENING)
    assert [bool(bold) for bold, _ in quoted] == [isinstance(c, Strong) for c in cells(OPENING)]
    readme = section((ROOT / "README.md").read_text(encoding="utf-8"), "Results")
    assert FIGURE.findall(readme) == FIGURE.findall(" ".join(cells(README)))


@pytest.mark.parametrize(
    "folder", sorted(p.parent.relative_to(RESULTS) for p in RESULTS.rglob("runs.csv")), ids=str
)
def test_the_runs_are_those_of_a_shipped_study(folder):
    table, arms = runs(folder), set(create_plan(folder.parts[0]).arms)
    assert set(table.arm) - {"idea"} <= arms
    if folder == Path("ranking/winner"):
        assert set(table.arm) == {"max", "awp", "blur"}
    else:
        assert all(arm.endswith("_default") for arm in arms - set(table.arm))
    assert set(table.status) <= {"finished", "diverged"}


@pytest.mark.parametrize(
    ("search", "scoring"),
    [("default_search", "default_confirm"), ("search_cifar10_finetune", "tuned_cifar10_finetune")],
)
def test_a_search_saw_neither_test_data_nor_the_seeds_of_its_scoring(search, scoring):
    assert runs(search).test_accuracy.isna().all()
    assert not set(runs(search).seed) & set(runs(scoring).seed)


def test_the_default_is_its_searchs_winner():
    winner, plan = SCRIPT["search_leads"]().index[0], create_plan("default_search")
    layer = AWPool2d(2)
    assert next(cell.overrides for cell in plan.cells if cell.arm == winner) == {
        "model.pool_options.init": pytest.approx(layer.weights.tolist(), abs=1e-4),
        "model.pool_lr": parameter_groups(layer)[1]["lr"],
    }
    assert create_plan("default_confirm").experiments == plan.experiments


def test_the_tuned_fine_tune_is_its_searchs_winner_and_nothing_more():
    name = "cifar10_finetune"
    searched = runs(f"search_{name}")
    grid = list(create_plan(f"search_{name}").cells[-1].grid)
    winner = dict(zip(grid, searched.groupby(grid).val_accuracy.mean().idxmax(), strict=True))
    expected = resolved(f"--config={name}", *as_flags({k: str(v) for k, v in winner.items()}))
    assert differences(expected.flat, resolved(f"--config={name}_tuned").flat) == {}


def test_the_walk_through_shows_the_committed_table():
    table = (RESULTS / "benchmark/table.md").read_text(encoding="utf-8").split("\n\n")[1]
    assert table in (ROOT / "docs/new-method.md").read_text(encoding="utf-8")


def test_the_rankings_winner_is_confirmed_on_fresh_seeds():
    assert SCRIPT["THE_WINNER"].arm == next(iter(SCRIPT["ranking"]()["mean rank"]))
    assert not set(runs("ranking").seed) & set(runs("ranking/winner").seed)


def test_the_ranking_has_every_method_on_the_benchmark():
    assert sorted(set(runs("ranking").arm)) == list_pools()
    assert sorted(create_plan("registry_fashion_mnist_small").arms) == list_pools()
    assert create_plan("ranking").experiments == create_plan("benchmark").experiments
    assert set(runs("ranking").status) == {"finished"}  # its means would hide a diverged seed
