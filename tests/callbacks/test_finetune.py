import pytest
import torch

from tests.helpers import (
    QUICK,
    assert_same_weights,
    fit,
    read_result,
    read_rows,
    refusal,
    weights,
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arms")
    for pool in ("max", "awp"):
        fit(folder / pool, *QUICK, f"--model.pool={pool}")
    return folder


def without_pooling(state):
    return {name: value for name, value in state.items() if ".pool" not in name}


def top_weights(folder):
    rows = read_rows(folder / "rank_weights.csv")
    return [float(row["value"]) for row in rows if (row["layer"], row["rank"]) == ("pool1", "1")]


def test_pretraining_is_exactly_the_max_pooling_control(runs):
    pretrained = without_pooling(weights(runs / "awp", "pretrained"))
    assert_same_weights(pretrained, dict(weights(runs / "max", "pretrained")))
    assert read_result(runs / "awp")["pretrained"] == read_result(runs / "max")["pretrained"]


def test_logits_wait_near_max_then_learn(runs):
    top = top_weights(runs / "awp")
    assert top[:3] == pytest.approx([0.98] * 3)
    assert abs(top[3] - 0.98) > 1e-4
    saved = torch.load(runs / "awp/checkpoints/pretrained.ckpt", weights_only=True)
    optimizer = saved["optimizer_states"][0]
    assert not set(optimizer["param_groups"][1]["params"]) & set(optimizer["state"])


@pytest.mark.parametrize("pool", ["max", "awp"])
def test_both_arms_follow_one_rate_schedule(runs, pool):
    rows = read_rows(runs / pool / "metrics.csv")
    assert [float(row["lr/network"]) for row in rows] == [2e-3, 2e-3, 1e-3, 1e-3]
    assert [float(row["lr/pool"]) for row in rows] == [0.1, 0.1, 5e-2, 5e-2]
    assert [float(row["phase"]) for row in rows] == [0, 0, 1, 1]


def test_the_papers_exact_max_start_stays_the_control(runs, tmp_path):
    fit(tmp_path, *QUICK, "--model.pool_options.init=exact_max")
    assert_same_weights(without_pooling(weights(tmp_path)), dict(weights(runs / "max")))


def test_a_chosen_gaussian_start_is_kept(tmp_path):
    fit(tmp_path, *QUICK, "--model.pool_options.init=gaussian")
    assert top_weights(tmp_path)[0] < 0.9


def test_best_is_never_a_pretraining_epoch(tmp_path):
    result = fit(tmp_path, *QUICK, "--trainer.limit_train_batches=20", "--finetune.lr=30")
    assert result["pretrained"]["val"]["loss"] < result["val"]["loss"]
    assert result["best_epoch"] >= 2


def test_early_stopping_judges_fine_tuning_alone(tmp_path):
    never_improves = ["monitor=val/acc", "patience=1", "min_delta=2"]
    stopper = [f"--trainer.callbacks.{setting}" for setting in never_improves]
    flags = ["--finetune.start_epoch=3", "--trainer.max_epochs=9"]
    result = fit(tmp_path, *QUICK, *flags, "--trainer.callbacks+=EarlyStopping", *stopper)
    assert result["epochs"] == 5


def test_run_that_ends_while_pretraining_reports_no_awp_result(tmp_path, capsys):
    flags = [f"--run_dir={tmp_path}", "--trainer.max_steps=3", "--trainer.logger=false"]
    assert "start_epoch is 2" in refusal(capsys, "fit", *QUICK, *flags)
    assert not (tmp_path / "result.json").exists()


def test_fine_tuning_starts_from_a_max_pooling_run(runs, tmp_path):
    flags = [f"--finetune.weights_from={runs / 'max'}", "--finetune.start_epoch=null"]
    result = fit(tmp_path, *QUICK, *flags, "--seed_everything=1")
    assert result["pretrained"]["test"] == read_result(runs / "max")["test"]
    top = top_weights(tmp_path)
    assert top[0] == pytest.approx(0.98) != top[1]


def test_frozen_weights_can_come_from_another_run(runs, tmp_path):
    flags = [f"--finetune.pool_weights_from={runs / 'awp'}", "--model.pool_options.frozen=true"]
    result = fit(tmp_path, *QUICK, *flags, "--finetune.start_epoch=null")
    assert result["rank_weights"] == read_result(runs / "awp")["rank_weights"]


@pytest.mark.parametrize(("source", "pool"), [("awp", "awp"), ("awp", "max"), ("avg", "awp")])
def test_the_pretrained_score_is_the_sources_own(source, pool, tmp_path):
    first = fit(tmp_path / "a", *QUICK, f"--model.pool={source}", "--finetune.start_epoch=null")
    flags = [f"--finetune.weights_from={tmp_path / 'a'}", "--finetune.start_epoch=0"]
    second = fit(tmp_path / "b", *QUICK, *flags, f"--model.pool={pool}")
    assert second["pretrained"]["test"] == first["test"]


def test_a_chosen_gaussian_start_of_the_global_pool_is_kept(tmp_path):
    flags = ["--model.global_pool=global_awp", "--model.global_pool_options.init=gaussian"]
    fit(tmp_path, *QUICK, *flags)
    rows = [row for row in read_rows(tmp_path / "rank_weights.csv") if row["epoch"] == "-1"]
    assert len({row["value"] for row in rows if row["layer"] == "pool2"}) == 16
