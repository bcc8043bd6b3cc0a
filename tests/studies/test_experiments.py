"""A study of several experiments, and one that goes by another measure than accuracy."""

import json
import math
import shutil
from pathlib import Path

import pytest
from scipy import stats

import rankpool
from rankpool.cli import main
from rankpool.errors import InputError
from rankpool.studies.analysis import Analysis
from rankpool.studies.folder import Study
from rankpool.studies.report import prose, score_figures
from rankpool.studies.report.recipe import recipe_table
from rankpool.studies.study_file import create_plan
from tests.helpers import read_result, read_rows, refusal
from tests.studies.helpers import made_up_study, study, study_args, write_yaml

pytestmark = pytest.mark.usefixtures("no_figures")
BASE = [0.90, 0.91, 0.92, 0.905]
AHEAD = [0.921, 0.93, 0.942, 0.924]
NEAR = [0.91, 0.93, 0.935, 0.91]  # p = 0.030 against BASE
LOW = [0.5, 0.52, 0.51, 0.493]


def table_of(path, select_by=None, **experiments):
    cells = [
        (arm, {}, scores, name) for name, own in experiments.items() for arm, scores in own.items()
    ]
    return made_up_study(path, cells, select_by)


def summary_of(path, **options):
    return rankpool.load_study(path, **options).summary.set_index(["experiment", "arm"])


def leading_rows(path):
    rankpool.load_study(path).report()
    lines = (path / "table.md").read_text().split("\n\n")[1].splitlines()
    return [line.strip("| ").split(" | ") for line in lines]


def test_verdicts_stay_within_an_experiment_and_are_corrected_over_all(tmp_path):
    one = {"max": BASE, "awp": NEAR}
    assert summary_of(table_of(tmp_path / "one", a=one)).verdict["a", "awp"] == "better"
    summary = summary_of(table_of(tmp_path / "two", a=one, b={"max": LOW, "awp": LOW[::-1]}))
    test, awp = stats.ttest_rel(NEAR, BASE), summary.loc["a", "awp"]
    assert (awp.verdict, awp.loss_verdict) == ("inconclusive", "inconclusive")
    assert awp.p_adjusted == pytest.approx(2 * test.pvalue * 0.05 / 0.04)
    assert (awp.bound_low, awp.bound_high) == pytest.approx(test.confidence_interval(0.98))
    assert summary["diff"]["b", "awp"] == pytest.approx(0)


def test_an_unfinished_experiment_counts_and_each_has_its_own_looks(tmp_path):
    waiting = dict.fromkeys(("max", "awp"), ["unfinished"] * 4)
    table_of(tmp_path, a={"max": BASE, "awp": AHEAD}, b={"max": BASE, "awp": AHEAD}, c=waiting)
    saved = Study.read(tmp_path)
    saved.looks = {"b/max": [2, 4], "b/awp": [2, 4]}
    saved.write()
    summary, p = summary_of(tmp_path), stats.ttest_rel(AHEAD, BASE).pvalue
    assert (summary.look["a", "awp"], summary.look["b", "awp"]) == (1, 2)
    adjusted = summary.p_adjusted["a", "awp"], summary.p_adjusted["b", "awp"]
    assert adjusted == pytest.approx((3 * p * 0.05 / 0.04, 2 * p * 0.05 / 0.005))


def test_the_leading_table_ranks_and_marks_the_arms(tmp_path):
    a, b = {"max": BASE, "avg": LOW, "awp": AHEAD}, {"max": BASE, "avg": BASE[::-1], "awp": LOW}
    assert leading_rows(table_of(tmp_path, a=a, b=b))[2:] == [
        ["max", "90.88 ± 0.85", "**90.88 ± 0.85**", "1.75", "2.05"],
        ["avg", "↓ 50.58 ± 1.18", "**90.88 ± 0.85**", "2.25", "42.35"],
        ["awp", "**↑ 92.92 ± 0.93**", "↓ 50.58 ± 1.18", "2.00", "40.30"],
    ]
    assert r"\textbf{$\uparrow$ 92.92 $\pm$ 0.93}" in (tmp_path / "table.tex").read_text()
    assert "<strong>↑ 92.92 ± 0.93</strong>" in (tmp_path / "report.html").read_text()


def test_an_arm_that_diverged_ranks_last_and_one_with_a_gap_is_not_ranked(tmp_path):
    a = {"max": BASE, "wild": [*AHEAD[:3], "diverged"], "new": AHEAD}
    rows = leading_rows(table_of(tmp_path, a=a, b={"max": BASE, "wild": AHEAD}))
    assert rows[3][1:] == ["93.10 ± 1.05 (3 of 4)", "**↑ 92.92 ± 0.93**", "1.50", "diverged"]
    assert rows[4][2:] == ["not run"]
    with pytest.raises(InputError, match="The baseline, new, has no runs on b"):
        rankpool.load_study(tmp_path, baseline="new")


def test_a_grid_and_a_verdict_follow_select_by_unless_told_otherwise(tmp_path):
    def scores(plain, balanced):
        return list(zip(plain, plain, balanced, balanced, strict=True))

    cells = [("max", {}, scores(BASE, BASE)), ("awp", {"lr": 1}, scores(AHEAD, LOW))]
    cells += [("awp", {"lr": 2}, scores(LOW, AHEAD))]
    made_up_study(tmp_path, cells, {"": "balanced_accuracy"})
    awp = rankpool.load_study(tmp_path).report().summary.iloc[1]
    assert (awp.lr, awp.verdict, awp.accuracy_verdict) == (2, "better", "worse")
    assert (awp.measure, awp["mean"]) == ("balanced_accuracy", pytest.approx(sum(AHEAD) / 4))
    assert (tmp_path / "table.md").read_text().startswith("Test balanced accuracy on digits")
    main(["report", str(tmp_path), "--judge_by=loss"])
    awp = read_rows(tmp_path / "summary.csv")[1]
    assert (float(awp["lr"]), awp["verdict"], float(awp["diff"]) < 0) == (1, "better", True)
    by_loss = Analysis(tmp_path, judge_by="loss")
    bound = -stats.ttest_rel(BASE, AHEAD).confidence_interval(0.96).low
    assert prose.verdicts(by_loss)[0].endswith(f"rules out a drop of more than {bound:.4f}.")
    assert score_figures.grid(by_loss, "lr").figure.axes[0].get_ylim()[1] < 1


def test_experiments_with_different_measures_are_one_family(tmp_path):
    arms = {"max": BASE, "awp": NEAR}
    summary = summary_of(table_of(tmp_path, {"b": "loss"}, a=arms, b=arms))
    assert list(summary.measure) == ["accuracy", "accuracy", "loss", "loss"]
    assert list(summary.p_holm.dropna()) == pytest.approx([2 * stats.ttest_rel(NEAR, BASE)[1]] * 2)
    assert list(summary.mean_rank) == [2, 1, 2, 1]
    assert all(map(math.isnan, summary.worst_shortfall))  # points and nats have no common worst
    with pytest.raises(InputError, match="has no balanced_accuracy"):
        summary_of(tmp_path, judge_by="balanced_accuracy")


def test_the_recipe_is_read_from_the_runs_and_names_the_arms_that_differ(tmp_path):
    made_up_study(tmp_path, [("max", {}, [0.9]), ("awp", {}, [0.9])])
    transform = [{"class_path": "v2.RandAugment", "init_args": {"num_ops": 2, "fill": None}}]
    for arm, rate in {"max": 0.1, "awp": 0.2}.items():
        optimizer = {"lr": rate, "momentum": 0.9, "nesterov": False}
        config = {
            "optimizer": {"class_path": "torch.optim.SGD", "init_args": optimizer},
            "data": {"batch_size": 64, "flip": True, "noise": 0.0, "mixup": 0.2},
            "data.transform": transform,
            "model": {"backbone_lr": 0.0, "pool_lr": None},
        }
        write_yaml(tmp_path / f"runs/{arm}/seed0/config.yaml", config)
    rows = dict(recipe_table(Analysis(tmp_path)).rows)
    assert [
        rows[name] for name in ("Optimizer", "Learning rates", "Batch size", "Augmentation")
    ] == [
        "SGD (momentum=0.9)",
        "0.1, 0.0 for the backbone [max]; 0.2, 0.0 for the backbone [awp]",
        "64",
        "horizontal flips, RandAugment (num_ops=2), mixup (alpha 0.2)",
    ]


def test_each_arm_runs_on_each_experiment_and_more_join_later(tmp_path, capsys):
    experiments = {"digits": None, "Big batches": {"config": "digits", "data.batch_size": 256}}
    file = write_yaml(tmp_path / "s.yaml", {"experiments": experiments, "arms": ["max", "awp"]})
    out = tmp_path / "out"
    study(out, file, "--seeds=1")
    study(out, file, "--seeds=2", "--experiments=digits")
    assert "2 of 4 run(s) to do" in capsys.readouterr().out
    runs = read_rows(out / "runs.csv")
    assert [row["experiment"] for row in runs] == ["digits"] * 4 + ["Big batches"] * 2
    assert len({read_result(out / row["folder"])["test"]["loss"] for row in runs}) == 6
    assert list(json.loads((out / "study.json").read_text())["looks"].values()) == [
        *([1, 2], [1, 2], [1], [1])
    ]
    assert "| Batch size | 256 |" in (out / "table.md").read_text()
    assert "began with --experiments" in refusal(capsys, *study_args(out))
    other = write_yaml(tmp_path / "other.yaml", {"extends": "digits"})
    alone = study_args(out, "--pools=awp", f"--experiments={other}")
    assert "The baseline, max, has no runs on other" in refusal(capsys, *alone)


def test_an_arm_that_cannot_run_on_the_last_experiment_is_refused_first(tmp_path, capsys):
    narrow = write_yaml(tmp_path / "lenet.yaml", {"extends": "digits", "model.network": "lenet"})
    args = study_args(tmp_path / "out", f"--experiments=digits,{narrow}", "--pools=max")
    assert "The arm max on lenet cannot run" in refusal(capsys, *args)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.label_smoothing=0.1", "awp: model.label_smoothing was null and is now 0.1\n"),
        ("--judge_by=balanced_accuracy", "awp: they have no balanced_accuracy to judge by\n"),
    ],
)
def test_older_runs_are_not_mixed_with_ones_that_use_a_later_setting(
    tmp_path, capsys, flag, message
):
    out = shutil.copytree(Path(__file__).parents[1] / "stored/format1", tmp_path / "study")
    flags = json.loads((out / "study.json").read_text())["plan"]["flags"]
    args = ["study", f"--out={out}", "--pools=max,awp", "--workers=0", *flags, flag]
    assert message in refusal(capsys, *args)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({}, {"experiments": "digits,digts"}, "'digts' is neither.*Choose from: .*omniglot"),
        ({}, {"experiments": ["digits", "digits"]}, "given twice"),
        ({}, {"experiments": ""}, "needs experiments"),
        ({}, {"experiments": "digits", "configs": "digits"}, "not both"),
        ({"experiments": ["digits"], "arms": {"a": {"config": "digits"}}}, {}, "of its own"),
        ({"judge_by": "f1"}, {}, "Choose from: accuracy, balanced_accuracy, loss"),
    ],
)
def test_refusals(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        create_plan(write_yaml(tmp_path / "s.yaml", content), **options)
