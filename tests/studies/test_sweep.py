import json
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from wandb import wandb_agent
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from rankpool.cli import main
from rankpool.config.files import find_config, shipped_names
from rankpool.config.settings import flatten
from rankpool.errors import InputError
from rankpool.runs.fit import Training
from rankpool.studies.sweep import Sweep, _plain, sweeps
from tests.helpers import QUICK, read_result, read_rows, refusal, resolved
from tests.studies.helpers import IN_PROCESS, write_yaml

pytestmark = pytest.mark.usefixtures("no_figures")
COMMAND = ["${env}", "rankpool", "fit", "--config", "digits", "--seed_everything=3", "${args}"]
RATE = {"optimizer.lr": {"distribution": "log_uniform_values", "min": 1e-4, "max": 1e-1}}


def sweep_file(tmp_path, **content):
    defaults = {"method": "grid", "command": COMMAND, "parameters": RATE}
    return write_yaml(tmp_path / "mine.yaml", defaults | content)


def sweep_args(file, *args):
    return ["sweep", str(file), f"--out={file.parent / 'out'}", *IN_PROCESS, *QUICK, *args]


@pytest.mark.parametrize("name", shipped_names("sweep"))
def test_fit_accepts_the_command_that_wandbs_agent_builds(name, data_root, tmp_path, monkeypatch):
    config = yaml.safe_load(find_config(name, "sweep").read_text())
    config.pop("run_cap", None)  # W&B's server takes it; this copy of its schema is older
    assert sweeps.schema_violations_from_proposed_config(config) == []
    trial = json.loads(json.dumps(sweeps.next_run(config, []).config))  # as the server sends it

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(wandb_agent.os, "environ", dict(wandb_agent.os.environ))
    monkeypatch.setattr(wandb_agent, "AgentProcess", SimpleNamespace)
    agent = SimpleNamespace(
        _sweep_command=config["command"],
        _run_processes={},
        **dict.fromkeys(["_in_jupyter", "_function", "_forward_signals"]),
    )
    order = {"run_id": "abc", "program": config["program"], "args": trial}
    wandb_agent.Agent._command_run(agent, order)

    command = agent._run_processes["abc"].command
    assert command[:5] == ["/usr/bin/env", "python", "-m", "rankpool", "fit"]
    settings = Training(resolved(*command[5:], f"--data.root={data_root}")).config.flat
    assert {key: settings[key] for key in trial} == {k: v["value"] for k, v in trial.items()}


def test_the_shipped_sweeps_have_their_sizes():
    assert Sweep.read("fashion_mnist_lr", {}).limit(None) == 4 * 7
    assert Sweep.read("cifar10_finetune_bayes", {}).limit(None) == 24


def test_a_grid_runs_each_trial_once_with_a_pooling_as_an_arm(tmp_path, capsys):
    parameters = {"model.pool": {"values": ["max", "awp"]}, "optimizer.lr": {"values": [1e-9, 0.1]}}
    file = sweep_file(tmp_path, parameters=parameters | {"data.noise": {"value": 0.1}})
    main(sweep_args(file, "--count=1"))
    main(sweep_args(file))
    output, rows = capsys.readouterr().out, read_rows(tmp_path / "out/runs.csv")
    assert "3 of 4 run(s) to do" in output
    assert [(row["arm"], row["optimizer.lr"], row["seed"]) for row in rows] == [
        (pool, rate, "3") for pool in ("max", "awp") for rate in ("1e-09", "0.1")
    ]
    best = max(rows, key=lambda row: float(row["val_accuracy"]))
    assert f"{float(best['val_accuracy']):.4f}, with --model.pool={best['arm']} " in output


def test_a_bayesian_search_sees_each_result_and_continues(tmp_path, monkeypatch, capsys):
    metric, seen, next_runs = {"name": "best/val_loss", "goal": "minimize"}, [], sweeps.next_runs

    def spy(config, history, n):
        seen.append([run.summary_metric(metric["name"]) for run in history])
        return next_runs(config, history, n=n)

    monkeypatch.setattr(sweeps, "next_runs", spy)
    file = sweep_file(tmp_path, method="bayes", metric=metric, run_cap=2)
    main(sweep_args(file))
    main(sweep_args(file, "--count=3"))
    rows = read_rows(tmp_path / "out/runs.csv")
    losses = [read_result(tmp_path / "out" / row["folder"])["val"]["loss"] for row in rows]
    assert len({row["optimizer.lr"] for row in rows}) == 3
    assert losses[:2] in seen
    assert f"Best best/val_loss: {min(losses):.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "flags", "best", "measure"),
    [
        ({}, ["--model.select_by=loss"], min, "loss"),
        (
            {"metric": {"name": "best/val_balanced_acc", "goal": "maximize"}},
            [],
            max,
            "balanced_accuracy",
        ),
    ],
)
def test_a_sweep_and_its_report_go_by_its_metric_or_else_by_select_by(
    tmp_path, capsys, content, flags, best, measure
):
    file = sweep_file(tmp_path, parameters={"optimizer.lr": {"values": [1e-9, 0.1]}}, **content)
    main(sweep_args(file, *flags))
    score = best(float(row[f"val_{measure}"]) for row in read_rows(tmp_path / "out/runs.csv"))
    assert f"val_{measure.replace('accuracy', 'acc')}: {score:.4f}" in capsys.readouterr().out
    assert read_rows(tmp_path / "out/summary.csv")[0]["measure"] == measure


def test_a_random_search_ends_when_it_has_tried_everything(tmp_path):
    file = sweep_file(
        tmp_path, method="random", parameters={"data.flip": {"values": [True, False]}}
    )
    main(sweep_args(file, "--count=9"))
    assert {row["data.flip"] for row in read_rows(tmp_path / "out/runs.csv")} == {"True", "False"}


def test_nested_parameters_are_swept_and_a_missing_goal_minimises(tmp_path, capsys):
    parameters = {
        "model": {"parameters": {"pool": {"value": "awp"}}},
        "optimizer": {"parameters": {"init_args": {"parameters": {"lr": {"values": [1e-9, 0.1]}}}}},
        "trainer.gradient_clip_val": {"value": "None"},
    }
    main(sweep_args(sweep_file(tmp_path, parameters=parameters, metric={"name": "best/val_loss"})))
    rows = read_rows(tmp_path / "out/runs.csv")
    assert [(row["arm"], row["optimizer.lr"]) for row in rows] == [("awp", "1e-09"), ("awp", "0.1")]
    losses = [read_result(tmp_path / "out" / row["folder"])["val"]["loss"] for row in rows]
    assert f"Best best/val_loss: {min(losses):.4f}" in capsys.readouterr().out


@pytest.mark.parametrize("form", ["args", "args_no_equals"])
def test_fit_reads_values_as_the_agent_spells_them(form):
    trial = {
        "optimizer": {"lr": 1e-05},
        "data.flip": True,
        "model": {"pool": "avg", "network_options": {"widths": [4, 8]}},
        "trainer.gradient_clip_val": None,
    }
    flags = create_sweep_command_args({"args": {k: {"value": v} for k, v in trial.items()}})[form]
    settings, expected = resolved("--config=digits", *flags).flat, flatten(trial)
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize("method", ["random", "bayes"])
def test_rounded_draws_keep_their_range_and_their_steps(tmp_path, method):
    parameters = {
        "narrow": {"min": 0.99991, "max": 0.99999},
        "odd": {"min": 1.00049, "max": 1.9},
        "steps": {"distribution": "q_uniform", "min": 100.0, "max": 200.0, "q": 0.125},
    }
    sweep = Sweep.read(str(sweep_file(tmp_path, method=method, parameters=parameters)), {})
    trials = [sweep._suggest([], 1)[0] for _ in range(10)]
    assert all(0.99991 <= trial["narrow"] <= 0.99999 for trial in trials)
    assert len({trial["narrow"] for trial in trials}) > 5
    assert all(trial["steps"] % 0.125 == 0 for trial in trials)
    assert _plain(np.float64(1.000495), parameters["odd"]) == 1.00049


def test_a_wrong_value_is_refused_before_a_search_reaches_it(tmp_path, capsys):
    parameters = {"model.pool": {"values": ["max", "awq"]}}
    file = sweep_file(tmp_path, method="random", parameters=parameters)
    assert "awq cannot run" in refusal(capsys, *sweep_args(file, "--count=1"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"metric": {"name": "test/acc", "goal": "maximize"}}, "chosen on validation data"),
        ({"method": "annealing"}, "not a W&B sweep file"),
        ({"command": ["python", "train.py", "${args}"]}, "must run `rankpool fit`"),
        ({"command": ["rankpool", "fit"]}, "must run `rankpool fit`"),
        ({"method": "random"}, "has no end"),
        ({"parameters": {"optimizer": {"parameters": None}}}, "give the optimizer.parameters"),
        ({"parameters": RATE | {"optimizer": {"parameters": {"lr": {"value": 1}}}}}, "lr twice"),
        ({"parameters": {"data": {"parameters": {"noise": {"min": 2, "max": 1}}}}}, "not less"),
        ({"method": "grid"}, "disallowed type with grid search"),
    ],
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        Sweep.read(str(sweep_file(tmp_path, **content)), {}).limit(None)
