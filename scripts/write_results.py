"""Fill the tables of docs/results.md, and draw its overview, from docs/results/*/runs.csv.

Each table is the text between `<!-- NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib import style

from rankpool.plotting import STYLE, panels
from rankpool.studies.analysis import against_baseline, against_pretrained
from rankpool.studies.report.drawing import forest
from rankpool.studies.report.markup import Strong, Table, as_markdown
from rankpool.studies.report.numbers import LOSS, PERCENT, SECONDS, Unit
from rankpool.studies.statistics import Comparison

RESULTS = Path(__file__).parent.parent / "docs" / "results"
PAGE = RESULTS.with_suffix(".md")
BASELINE = "max"
LOOKS = [{"fmt": "o", "color": colour} for colour in ("#0072B2", "#D55E00")]  # untuned, tuned

# What Zhao and He report: test accuracy, and the fine-tune's change in accuracy and loss.
PAPER_FASHION_MNIST = {"max": 0.9175, "avg": 0.9209, "strided": 0.9161, "awp": 0.9230}
PAPER_FINETUNE = {"test_accuracy": 0.0043, "test_loss": -0.01}
PAPER_FINETUNE_ARM = "awp_exact_max"

# A column's title, and its text for each row.
Columns = dict[str, Mapping[str, str]]


class Runs:
    """The finished runs of a study, at each arm's chosen grid values."""

    def __init__(self, study: str) -> None:
        self.table = every = pd.read_csv(RESULTS / study / "runs.csv").assign(experiment=study)
        self.finished = every[every.status == "finished"]
        self.arms = dict(list(self.finished[self.finished.chosen].groupby("arm", sort=False)))

    def spreads(self, column: str, unit: Unit) -> dict[str, str]:
        return {arm: unit.spread(list(runs[column])) for arm, runs in self.arms.items()}

    def seeds(self) -> dict[str, str]:
        return {arm: str(len(runs)) for arm, runs in self.arms.items()}

    def against_baseline(self, column: str, baseline: str = BASELINE) -> dict[str, Comparison]:
        tests = against_baseline(self.table, column, baseline)
        return {arm: test for (_, arm), test in tests.items()}

    def gains(self, column: str) -> dict[str, Comparison]:
        return {arm: test for (_, arm), test in against_pretrained(self.table, column).items()}


def differences(tests: Mapping[str, Comparison], unit: Unit) -> dict[str, str]:
    """Bold where the Holm-corrected test has a verdict."""
    return {
        arm: Strong(unit.difference(test))
        if test.verdict in ("better", "worse")
        else unit.difference(test)
        for arm, test in tests.items()
    }


def against_max(runs: Runs, baseline: str = BASELINE) -> Columns:
    return {
        "accuracy, %": runs.spreads("test_accuracy", PERCENT),
        f"minus {baseline}": differences(runs.against_baseline("test_accuracy", baseline), PERCENT),
        "loss": runs.spreads("test_loss", LOSS),
        f"loss minus {baseline}": differences(runs.against_baseline("test_loss", baseline), LOSS),
    }


def scores(study: str) -> Columns:
    runs = Runs(study)
    steadiness = differences(runs.against_baseline("shift1_consistency"), PERCENT)
    return {"seeds": runs.seeds()} | against_max(runs) | {"steadiness minus max": steadiness}


def gains(study: str) -> Columns:
    runs = Runs(study)
    return {
        "pretrained, %": runs.spreads("pretrained_test_accuracy", PERCENT),
        "gain": differences(runs.gains("test_accuracy"), PERCENT),
        "the paper's gain": {
            PAPER_FINETUNE_ARM: PERCENT.text(PAPER_FINETUNE["test_accuracy"], "+")
        },
        "loss change": differences(runs.gains("test_loss"), LOSS),
        "the paper's change": {PAPER_FINETUNE_ARM: Unit(1, 2).text(PAPER_FINETUNE["test_loss"])},
    }


def fashion_mnist() -> Columns:
    runs, paper = Runs("paper_fashion_mnist"), PAPER_FASHION_MNIST
    rates = {arm: f"{own['optimizer.lr'].iloc[0]:g}" for arm, own in runs.arms.items()}
    leads = {arm: value - paper[BASELINE] for arm, value in paper.items() if arm != BASELINE}
    return {
        "rate": rates,
        "seeds": runs.seeds(),
        "the paper, %": {arm: PERCENT.text(value) for arm, value in paper.items()},
        "the paper, minus max": {arm: PERCENT.text(lead, "+") for arm, lead in leads.items()},
    } | against_max(runs)


def omniglot() -> Columns:
    runs = Runs("paper_omniglot")
    return {"seeds": runs.seeds()} | against_max(runs) | as_in_the_paper("awp", 0.0066, -0.022)


def resnet() -> Columns:
    runs = Runs("paper_cifar10_resnet18")
    dense = differences(runs.against_baseline("test_accuracy", "dense_max"), PERCENT)
    compared = against_max(runs, "original") | {"minus dense_max": dense}
    return {"seeds": runs.seeds()} | compared | as_in_the_paper("dense_awp", 0.008, -0.032)


def as_in_the_paper(arm: str, accuracy: float, loss: float) -> Columns:
    return {
        "the paper's differences": {arm: f"{PERCENT.text(accuracy, '+')}, {Unit(1, 3).text(loss)}"}
    }


def search(study: str) -> Columns:
    """Every setting that was tried, best first."""
    finished = Runs(study).finished
    grid = finished.loc[:, "test_loss":"status"].columns[1:-1]
    tried = finished.groupby(["arm", *grid], dropna=False)
    columns: dict[str, dict[str, str]] = {"seeds": {}, "validation, %": {}, "validation loss": {}}
    for (arm, *values), runs in sorted(tried, key=lambda item: -item[1].val_accuracy.mean()):
        row = ", ".join(map(str, values)) if arm == "search" else arm
        columns["seeds"][row] = str(len(runs))
        columns["validation, %"][row] = PERCENT.spread(list(runs.val_accuracy))
        columns["validation loss"][row] = LOSS.spread(list(runs.val_loss))
    return dict(columns)


def registry() -> Columns:
    runs = Runs("registry_fashion_mnist_small")
    order = sorted(runs.arms, key=lambda arm: -runs.arms[arm].test_accuracy.mean())
    columns = {"rank": {arm: str(place) for place, arm in enumerate(order, 1)}}
    times = {arm: SECONDS.text(own.epoch_seconds.median()) for arm, own in runs.arms.items()}
    compared = against_max(runs)
    del compared["loss minus max"]
    return columns | {"seeds": runs.seeds()} | compared | {"seconds per epoch": times}


TABLES: dict[str, Callable[[], Columns]] = {
    "finetune gains": partial(gains, "paper_cifar10_finetune"),
    "finetune": partial(scores, "paper_cifar10_finetune"),
    "fashion": fashion_mnist,
    "omniglot": omniglot,
    "resnet": resnet,
    "finetune search": partial(search, "search_cifar10_finetune"),
    "tuned finetune gains": partial(gains, "tuned_cifar10_finetune"),
    "tuned finetune": partial(scores, "tuned_cifar10_finetune"),
    "small search": partial(search, "search_fashion_mnist_small"),
    "tuned small": partial(scores, "tuned_fashion_mnist_small"),
    "registry": registry,
}


def as_table(columns: Columns) -> str:
    arms = list(dict.fromkeys(arm for cells in columns.values() for arm in cells))
    rows = [[arm, *(cells.get(arm, "") for cells in columns.values())] for arm in arms]
    table = Table("", ["arm", *columns], rows, words=["arm"])
    return as_markdown([table]).strip()


def filled(page: str) -> str:
    def fill(block: re.Match[str]) -> str:
        return f"<!-- {block[1]} -->\n\n{as_table(TABLES[block[1]]())}\n\n<!-- end -->"

    return re.sub(r"<!-- ([\w ]+) -->\n.*?<!-- end -->", fill, page, flags=re.DOTALL)


def draw_overview() -> None:
    rows = [
        ("CIFAR-10, the paper's start", "paper_cifar10_finetune", PAPER_FINETUNE_ARM),
        ("CIFAR-10, started near max", "paper_cifar10_finetune", "awp"),
        ("CIFAR-10, tuned", "tuned_cifar10_finetune", "awp_tuned"),
        ("Fashion-MNIST, shortened", "paper_fashion_mnist", "awp"),
        ("Fashion-MNIST, small network", "tuned_fashion_mnist_small", "awp"),
        ("Fashion-MNIST, small, tuned", "tuned_fashion_mnist_small", "awp_tuned"),
    ]
    measures = [
        ("test_accuracy", 100, "accuracy, points (higher is better)"),
        ("test_loss", 1, "loss (lower is better)"),
    ]
    figure, all_axes = panels(2, 3.2, sharey=True)
    for axes, (column, scale, label) in zip(all_axes, measures, strict=True):
        tests = [
            (title, Runs(study).against_baseline(column)[arm], LOOKS[arm == "awp_tuned"])
            for title, study, arm in rows
        ]
        forest(axes, tests, scale)
        axes.set_xlabel(label)
    figure.suptitle("AWP minus max pooling on test data: seeds, and their mean's 95% interval")
    figure.savefig(RESULTS / "overview.png", dpi=150)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    with style.context(["default", STYLE]):
        draw_overview()
