"""Fill the tables of docs/results.md, and draw its overview, from docs/results/*/runs.csv.

Each table is the text between `<!-- NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib import style
from matplotlib.lines import Line2D

from rankpool.plotting import STYLE, panels
from rankpool.studies.analysis import against_baseline, against_pretrained, direction
from rankpool.studies.report.drawing import forest
from rankpool.studies.report.markup import Strong, Table, as_markdown
from rankpool.studies.report.numbers import LOSS, PERCENT, Unit
from rankpool.studies.statistics import Comparison, compare

RESULTS = Path(__file__).parent.parent / "docs" / "results"
PAGE = RESULTS.with_suffix(".md")
BASELINE = "max"
CONTROLS = ("max", "avg")
PAPERS_START, DEFAULT = ({"fmt": "o", "color": colour} for colour in ("#D55E00", "#0072B2"))
# The test accuracies that Zhao and He report.
PAPER_FASHION_MNIST = {"max": 0.9175, "avg": 0.9209, "strided": 0.9161, "awp": 0.9230}
SETTINGS = {
    "cifar10_lenet": "LeNet",
    "fashion_mnist_small": "Small convnet",
    "omniglot_quick": "Few-shot",
    "cifar10_resnet9_small": "ResNet-9",
}
BENCHMARK = {
    "fashion_mnist_quick": "Fashion-MNIST",
    "cifar10_quick": "CIFAR-10",
    "omniglot_quick": "Omniglot",
}

# A column's title, and its text for each row.
Columns = dict[str, Mapping[str, str]]


def read(study: str) -> pd.DataFrame:
    runs = pd.read_csv(RESULTS / study / "runs.csv")
    return runs if "experiment" in runs else runs.assign(experiment=study)


class Runs:
    """The finished runs of a study with one experiment, at each arm's chosen grid values."""

    def __init__(self, study: str) -> None:
        self.table = every = read(study)
        chosen = every[(every.status == "finished") & every.chosen]
        self.arms = dict(list(chosen.groupby("arm", sort=False)))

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
        "loss change": differences(runs.gains("test_loss"), LOSS),
    }


def fashion_mnist() -> Columns:
    runs = Runs("paper_fashion_mnist")
    paper = {arm: PERCENT.text(value) for arm, value in PAPER_FASHION_MNIST.items()}
    average = differences(runs.against_baseline("test_accuracy", "avg"), PERCENT)
    compared = against_max(runs) | {"minus avg": average}
    return {"seeds": runs.seeds(), "the paper, %": paper} | compared


def omniglot() -> Columns:
    runs = Runs("paper_omniglot")
    return {"seeds": runs.seeds()} | against_max(runs)


def resnet() -> Columns:
    runs = Runs("paper_cifar10_resnet18")
    dense = differences(runs.against_baseline("test_accuracy", "dense_max"), PERCENT)
    return {"seeds": runs.seeds()} | against_max(runs, "original") | {"minus dense_max": dense}


def by_seed(study: str, column: str) -> pd.DataFrame:
    """A row for each experiment and seed, and a column for each arm."""
    return read(study).pivot(index=["experiment", "seed"], columns="arm", values=column)


def search_leads() -> pd.DataFrame:
    """Arms by experiments: the paired lead over the better control, least shortfall first."""
    scores = by_seed("default_search", "val_accuracy")
    arms = scores.drop(columns=list(CONTROLS))
    over = [arms.sub(scores[control], axis=0).groupby("experiment").mean() for control in CONTROLS]
    leads = pd.concat(over).groupby("experiment").min().T[list(SETTINGS)]
    leads = leads.assign(worst=leads.min(axis=1).clip(upper=0), mean=leads.mean(axis=1))
    return leads.sort_values(["worst", "mean"], ascending=False)


def default_search() -> Columns:
    leads, seeds = search_leads(), read("default_search").groupby("arm").seed.nunique()
    columns: Columns = {"seeds": {arm: str(seeds[arm]) for arm in leads.index}}
    for name, title in SETTINGS.items():
        columns[title] = {arm: PERCENT.text(lead, "+") for arm, lead in leads[name].items()}
    worst = {arm: PERCENT.text(abs(lead)) for arm, lead in leads.worst.items()}
    return columns | {"worst shortfall": worst}


@dataclass(frozen=True)
class Confirmation:
    """A study that sets one arm against several controls, on experiments that have titles."""

    study: str
    arm: str
    controls: tuple[str, ...]
    titles: dict[str, str]

    def leads(self, column: str) -> dict[str, dict[str, Comparison]]:
        """By control and title, corrected as one family."""
        scores = by_seed(self.study, column)
        pairs = {
            (control, title): (scores[self.arm][name].to_dict(), scores[control][name].to_dict())
            for control in self.controls
            for name, title in self.titles.items()
        }
        tests = compare(pairs, higher_is_better=direction(column) > 0)
        return {c: {t: tests[c, t] for t in self.titles.values()} for c in self.controls}

    def scores(self, column: str, unit: Unit) -> Columns:
        scores = by_seed(self.study, column)
        spreads: Columns = {
            arm: {title: unit.spread(list(scores[arm][n])) for n, title in self.titles.items()}
            for arm in (*self.controls, self.arm)
        }
        leads = self.leads(column).items()
        return spreads | {f"{self.arm} minus {c}": differences(tests, unit) for c, tests in leads}


THE_DEFAULT = Confirmation("default_confirm", "awp", CONTROLS, SETTINGS)
THE_WINNER = Confirmation("ranking/winner", "blur", (BASELINE, "awp"), BENCHMARK)


def ranking() -> Columns:
    """Every method by its mean rank. Bold is a verdict against max, corrected over the table."""
    runs = read("ranking")
    groups = runs.groupby(["arm", "experiment"])
    means, seconds = groups.test_accuracy.mean().unstack(), groups.epoch_seconds.median().unstack()
    ranks = means.round(12).rank(ascending=False).mean(axis=1).sort_values(kind="stable")
    tests = against_baseline(runs, "test_accuracy", BASELINE)
    columns: Columns = {"mean rank": {arm: f"{rank:.1f}" for arm, rank in ranks.items()}}
    for name, title in BENCHMARK.items():
        leads = differences({arm: tests[name, arm] for arm in ranks.index.drop(BASELINE)}, PERCENT)
        columns[title] = leads | {BASELINE: f"({PERCENT.text(means[name][BASELINE])})"}
    times = (seconds / seconds.loc[BASELINE]).mean(axis=1)
    return columns | {"time": {arm: f"{ratio:.1f}" for arm, ratio in times.items()}}


TABLES: dict[str, Callable[[], Columns]] = {
    "finetune gains": partial(gains, "paper_cifar10_finetune"),
    "finetune": partial(scores, "paper_cifar10_finetune"),
    "fashion": fashion_mnist,
    "omniglot": omniglot,
    "resnet": resnet,
    "tuned finetune": partial(scores, "tuned_cifar10_finetune"),
    "default search": default_search,
    "default accuracy": partial(THE_DEFAULT.scores, "test_accuracy", PERCENT),
    "default loss": partial(THE_DEFAULT.scores, "test_loss", LOSS),
    "ranking": ranking,
    "winner": partial(THE_WINNER.scores, "test_accuracy", PERCENT),
}


def as_table(columns: Columns) -> str:
    arms = list(dict.fromkeys(arm for cells in columns.values() for arm in cells))
    rows = [[arm, *(cells.get(arm, "") for cells in columns.values())] for arm in arms]
    first = "setting" if arms[0] in (SETTINGS | BENCHMARK).values() else "arm"
    table = Table("", [first, *columns], rows, words=[first])
    return as_markdown([table]).strip()


def filled(page: str) -> str:
    def fill(block: re.Match[str]) -> str:
        return f"<!-- {block[1]} -->\n\n{as_table(TABLES[block[1]]())}\n\n<!-- end -->"

    return re.sub(r"<!-- ([\w ]+) -->\n.*?<!-- end -->", fill, page, flags=re.DOTALL)


def overview_rows(column: str) -> list[tuple[str, dict[str, Comparison], dict[str, str]]]:
    """Each row's title, its comparison with each control, and its look."""
    dense = ("dense_max", "dense_avg")
    papers = [
        ("CIFAR-10, fine-tuned", "paper_cifar10_finetune", "awp", [BASELINE], DEFAULT),
        ("Fashion-MNIST", "paper_fashion_mnist", "awp_default", CONTROLS, DEFAULT),
        ("Fashion-MNIST", "paper_fashion_mnist", "awp", CONTROLS, PAPERS_START),
        ("Omniglot, shortened", "paper_omniglot", "awp", CONTROLS, PAPERS_START),
        ("ResNet-18, shortened", "paper_cifar10_resnet18", "dense_awp", dense, PAPERS_START),
    ]
    leads = THE_DEFAULT.leads(column)
    rows = [(title, {c: leads[c][title] for c in CONTROLS}, DEFAULT) for title in SETTINGS.values()]
    for title, study, arm, controls, look in papers:
        runs = Runs(study)
        tests = {c: runs.against_baseline(column, c)[arm] for c in controls}
        rows.append((title, tests, look))
    return rows


def draw_overview() -> None:
    measures = [
        ("test_accuracy", 100, "accuracy, points (higher is better)"),
        ("test_loss", 1, "loss (lower is better)"),
    ]
    compared = {column: overview_rows(column) for column, _, _ in measures}
    rivals = [
        min(tests, key=lambda control: tests[control].diff)
        for _, tests, _ in compared["test_accuracy"]
    ]
    figure, all_axes = panels(2, 4, sharey=True)
    for axes, (column, scale, label) in zip(all_axes, measures, strict=True):
        rows = [
            (f"{title}: {rival.removeprefix('dense_')}", tests[rival], look)
            for (title, tests, look), rival in zip(compared[column], rivals, strict=True)
        ]
        forest(axes, rows, scale)
        axes.set_xlabel(label)
    figure.suptitle("AWP minus the more accurate control on test data: seeds, and 95% intervals")
    marks = [Line2D([], [], marker="o", color=look["color"]) for look in (DEFAULT, PAPERS_START)]
    figure.legend(marks, ["the default", "the paper's start"], loc="outside lower center", ncols=2)
    figure.savefig(RESULTS / "overview.png", dpi=150)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    with style.context(["default", STYLE]):
        draw_overview()
