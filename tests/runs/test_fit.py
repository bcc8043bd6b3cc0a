import json
import os
import shutil

import pytest
import torch
import yaml
from filelock import FileLock

from rankpool import list_pools
from rankpool.cli import main
from rankpool.config.files import shipped_names
from rankpool.runs.provenance import rank_position
from rankpool.tasks import Classifier
from tests.helpers import (
    QUICK,
    assert_same_run,
    assert_same_weights,
    fit,
    read_result,
    read_rows,
    refusal,
    resolved,
    run_python,
    wandb_records,
    weights,
)
from tests.miniatures import OMNIGLOT_FLAGS
from tests.probes import WATCH

SHORTENED = {
    "cifar10_finetune": ["--finetune.start_epoch=1"],
    "cifar10_resnet18": ["--model.network_options.width=4"],
    "cifar10_fast": ["--model.network_options.width=4"],
    "omniglot_quick": [*OMNIGLOT_FLAGS, "--data.n_query=1"],
    "digits": ["--finetune.start_epoch=1"],
    "omniglot": OMNIGLOT_FLAGS,
}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """A newcomer's bare `rankpool fit`: no flags, no W&B account and no terminal."""
    home = tmp_path_factory.mktemp("home")
    hidden = ("WANDB_", "NETRC", "TRITON_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    env |= {"HOME": str(home), "CUDA_VISIBLE_DEVICES": ""}
    done = run_python("-m", "rankpool", "fit", cwd=home, env=env, input="")
    assert done.returncode == 0, done.stderr
    (folder,) = home.glob("runs/digits/*")
    return folder, done


@pytest.fixture(scope="module")
def quick_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quick")
    fit(folder, *QUICK)
    return folder


@pytest.mark.xdist_group("first_run")
class TestBareFit:
    def test_learns_and_reports(self, first_run):
        folder, done = first_run
        result = read_result(folder)
        assert result["test"]["accuracy"] >= 0.96
        assert result["test"]["count"] == 359
        assert min(values[0] for values in result["rank_weights"].values()) < 0.95
        assert (result["format"], result["backend"], result["seed"]) == (2, "numba", 0)
        assert f"{result['test']['accuracy']:.2%}" in done.stdout
        assert done.stderr == ""
        assert (folder / "rank_weights.png").read_bytes().startswith(b"\x89PNG")

    def test_reports_the_best_fine_tuning_epoch(self, first_run):
        folder, _ = first_run
        result, rows = read_result(folder), read_rows(folder / "metrics.csv")
        assert [int(row["epoch"]) for row in rows] == list(range(20))
        assert result["best_epoch"] >= 5
        best = max(float(row["val/acc"]) for row in rows[5:])
        assert result["val"]["accuracy"] == pytest.approx(best)
        chosen = rows[result["best_epoch"]]
        assert result["val"]["loss"] == pytest.approx(float(chosen["val/loss"]), rel=1e-5)
        at_switch = float(rows[4]["val/loss"])
        assert result["pretrained"]["val"]["loss"] == pytest.approx(at_switch, rel=1e-5)

    def test_offline_wandb_run_holds_scores_and_trajectories(self, first_run):
        folder, _ = first_run
        result = read_result(folder)
        (records,) = wandb_records(folder)
        history = [record["history"]["item"] for record in records if record["type"] == "history"]

        def series(key):
            return [row[key] for row in history if key in row]

        assert series("test/acc") == [result["test"]["accuracy"]]
        assert series("best/val_acc") == [result["val"]["accuracy"]]
        assert len(series("val/acc")) == len(series("train/loss")) == 20
        assert series("phase") == [0] * 5 + [1] * 15
        assert series("lr/pool")[-1] == pytest.approx(5e-2)
        top = series("rank_weights/pool1/weights/1")
        assert (top[0], top[-1]) == pytest.approx((0.98, result["rank_weights"]["pool1"][0]))
        config = json.dumps([record for record in records if record["type"] == "config"])
        for key in ("model.pool", "trajectories/pool1", "trajectories/pool2", "confusion_matrix"):
            assert key in config


@pytest.mark.parametrize(
    "name", [n for n in shipped_names() if not n.startswith(("folder", "arrays", "finetune"))]
)
def test_shipped_experiment_runs(name, data_root, tmp_path):
    base = name.removesuffix("_tuned")
    flags = [f"--config={name}", f"--data.root={data_root}", *SHORTENED.get(base, [])]
    result = fit(tmp_path, *flags, "--trainer.max_epochs=2")
    assert result["name"] == name
    assert result["test"]["count"] == {"d": 359, "f": 21, "c": 10, "o": 11}[name[0]]
    assert result["rank_weights"]
    assert ("pretrained" in result) == (base in ("digits", "cifar10_finetune"))


@pytest.mark.parametrize("pool", list_pools())
def test_every_pooling_trains_through_the_command(pool, tmp_path):
    flags = ["--trainer.max_epochs=2", "--finetune.start_epoch=1", "--trainer.limit_test_batches=1"]
    result = fit(tmp_path, *QUICK, *flags, f"--model.pool={pool}")
    assert result["pool"] == pool
    logged = {row["layer"] for row in read_rows(tmp_path / "rank_weights.csv")}
    assert logged == {*result["rank_weights"], *result["pool_parameters"]}


def test_saved_config_repeats_the_run(quick_run, tmp_path):
    fit(tmp_path, f"--config={quick_run / 'config.yaml'}")
    assert_same_run(tmp_path, quick_run)


def test_another_seed_gives_another_run(quick_run, tmp_path):
    result = fit(tmp_path, *QUICK, "--seed_everything=1")
    assert result["test"]["loss"] != read_result(quick_run)["test"]["loss"]


def test_poolings_on_one_seed_share_data_and_other_weights(tmp_path, monkeypatch):
    seen = {}
    monkeypatch.setenv("WATCH_FOLDER", str(tmp_path))
    for pool in ("max", "awp", "strided"):
        fit(tmp_path / pool, *QUICK, WATCH, "--finetune.start_epoch=null", f"--model.pool={pool}")
        seen[pool] = torch.load(tmp_path / "rank0.pt")
    for pool in ("awp", "strided"):
        assert_same_weights(seen[pool]["images"], seen["max"]["images"])
        first = {k: v for k, v in seen[pool]["first_weights"].items() if ".pool" not in k}
        assert_same_weights(first, seen["max"]["first_weights"])


def test_checkpoint_rebuilds_the_task_without_data(quick_run):
    best, pretrained = (
        Classifier.load_from_checkpoint(quick_run / f"checkpoints/{name}.ckpt", weights_only=True)
        for name in ("best", "pretrained")
    )
    assert_same_weights(best.state_dict(), weights(quick_run, "best"))
    assert (best.network.pool1.pretraining, pretrained.network.pool1.pretraining) == (False, True)


def test_test_and_validate_repeat_the_result_of_a_moved_run(quick_run, tmp_path, capsys):
    moved = shutil.copytree(quick_run, tmp_path / "moved")
    result = read_result(moved)
    main(["validate", f"--run={moved}", "--trainer.accelerator=cpu"])
    assert f"loss {result['val']['loss']:.4f}" in capsys.readouterr().out
    main(["test", f"--run={moved}", "--trainer.accelerator=cpu"])
    (scores,) = moved.glob("tests/*/scores.json")
    assert json.loads(scores.read_text())["test"] == result["test"]
    assert read_result(moved) == result


def test_later_test_logs_its_class_scores_to_wandb(quick_run, tmp_path):
    run = shutil.copytree(quick_run, tmp_path / "run")
    main(["test", f"--run={run}", "--trainer.accelerator=cpu", "--trainer.logger=true"])
    (place,) = run.glob("tests/*")
    logged = json.dumps(wandb_records(place))
    assert f'"test/acc": {read_result(run)["test"]["accuracy"]}' in logged
    assert "test/confusion_matrix" in logged
    assert len(read_rows(place / "class_accuracy.csv")) == 10


def test_another_poolings_checkpoint_is_scored_as_it_was_trained(tmp_path, capsys):
    results = {
        pool: fit(tmp_path / pool, *QUICK, f"--model.pool={pool}") for pool in ("max", "avg")
    }
    command = ["test", f"--run={tmp_path / 'max'}", f"--ckpt_path={tmp_path / 'avg'}"]
    own_score = f"loss {results['avg']['test']['loss']:.4f}"
    for flags, is_own in [([], True), (["--model.pool=max"], False)]:
        capsys.readouterr()
        main([*command, *flags, "--trainer.accelerator=cpu"])
        assert (own_score in capsys.readouterr().out) == is_own


def test_class_tables_add_up_to_the_accuracy(quick_run):
    test = read_result(quick_run)["test"]
    rows = read_rows(quick_run / "confusion_matrix.csv")
    diagonal = sum(int(row[row["true \\ predicted"]]) for row in rows)
    assert diagonal / 359 == test["accuracy"]
    classes = read_rows(quick_run / "class_accuracy.csv")
    assert sum(float(c["accuracy"]) * int(c["count"]) for c in classes) == pytest.approx(diagonal)


def test_epoch_without_validation_has_no_stale_score(tmp_path):
    result = fit(tmp_path, *QUICK, "--trainer.check_val_every_n_epoch=3")
    rows = read_rows(tmp_path / "metrics.csv")
    assert [bool(row["val/acc"]) for row in rows] == [False, False, True, False]
    assert result["best_epoch"] == 2


def test_flags_win_over_a_checkpoints_settings(quick_run, tmp_path):
    last = quick_run / "checkpoints/last.ckpt"
    flags = ["--trainer.max_epochs=5", "--finetune.lr=0.125"]
    fit(tmp_path, *QUICK, f"--ckpt_path={last}", *flags)
    assert read_rows(tmp_path / "metrics.csv")[4]["lr/network"] == "0.125"


@pytest.mark.parametrize(
    "flags",
    [
        ["--trainer.precision=bf16-true"],
        ["--trainer.precision=bf16-mixed", "--trainer.gradient_clip_val=1"],
        ["--trainer.precision=64-true", "--trainer.accumulate_grad_batches=2"],
        ["--trainer.num_sanity_val_steps=1", "--trainer.val_check_interval=10"],
        ["--trainer.max_steps=70", "--trainer.callbacks+=TQDMProgressBar"],
        ["--model.pool_options.sharing=channel", "--optimizer=SGD", "--optimizer.momentum=0.9"],
        ["--model.pool_options.sharing=network"],
    ],
    ids=lambda flags: flags[0],
)
def test_other_settings_learn(flags, tmp_path):
    whole = ["--trainer.limit_train_batches=null", "--optimizer.lr=0.03", "--finetune.lr=0.03"]
    assert fit(tmp_path, *QUICK, *whole, "--data.noise=0", *flags)["test"]["accuracy"] > 0.7


def test_overfitting_repeats_its_batches(tmp_path, monkeypatch):
    monkeypatch.setenv("WATCH_FOLDER", str(tmp_path))
    fit(tmp_path / "run", *QUICK, WATCH, "--trainer.overfit_batches=1")
    first, *later = torch.load(tmp_path / "rank0.pt")["images"]
    assert_same_weights(later, [first] * 3)


def test_print_config_shows_the_resolved_settings(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["fit", "--config", "omniglot", "--optimizer.lr=3e-4", "--print_config"])
    config = yaml.safe_load(capsys.readouterr().out)
    assert stopped.value.code == 0
    assert config["optimizer"]["init_args"]["lr"] == 3e-4
    assert config["data"]["init_args"]["n_way"] == 20


def test_a_schedule_can_be_switched_off():
    assert resolved("--config=omniglot", "--lr_scheduler=null").lr_scheduler is None


def test_help_imports_no_framework():
    done = run_python("-X", "importtime", "-m", "rankpool", "--help")
    assert "pools" in done.stdout
    assert " torch" not in done.stderr


@pytest.mark.parametrize(
    ("values", "position"), [([1, 0, 0, 0], 0), ([0.25] * 4, 1), ([0, 0, 0, 1], 2)]
)
def test_rank_position_runs_from_max_through_average_to_min(values, position):
    assert rank_position(torch.tensor(values, dtype=torch.float32)) == pytest.approx(position)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--model.pool=maks"], ["'maks'", "avg", "strided"]),
        (["--config=fashion"], ["'fashion'", "fashion_mnist_small"]),
        (["--model.network=vgg"], ["'vgg'", "lenet"]),
        (["--model.network_options.widht=3"], ["'widht'", "widths"]),
        (["--model.network_options.widths=abc"], ["widths", "abc"]),
        (["--model.network_options={dropout: 2, hidden: [4]}"], ["dropout", "2"]),
        (["--model.network=conv4", "--model.network_options={}"], ["8x8", "too small"]),
        (["--model.pool_options.init=[1,2]"], ["init", "(4,)"]),
        (["--model.global_pool=max"], ["global_pool", "'max'"]),
        (["--trainer.max_epochs=5"], ["start_epoch is 5", "max_epochs is 5"]),
        (["--optimizer.lr=-1"], ["learning rate", "-1"]),
        (["--data.batch_size=0"], ["batch_size", "0"]),
        (["--data.val_fraction=1"], ["val_fraction", "1"]),
        (["--seed_everything=-1"], ["seed", "-1"]),
        (["--trainer.accelerator=abacus"], ["abacus"]),
        (["--trainer.strategy=ddp_spawn"], ["spawns", "strategy=ddp"]),
        (["--trainer.val_check_interval=99"], ["99", "21 steps"]),
        (["--trainer.devices=0"], ["devices", "0"]),
        (["--trainer.enable_checkpointing=false"], ["enable_checkpointing"]),
        (["--config=omniglot", "--data=Digits"], ["MatchingNetwork", "Digits"]),
        (["--finetune.weights_from=nowhere"], ["nowhere"]),
    ],
    ids=lambda value: value[0],
)
def test_bad_setting_is_refused_before_a_folder_exists(flags, named, tmp_path, capsys):
    message = refusal(capsys, "fit", f"--run_dir={tmp_path / 'run'}", *flags)
    assert all(word in message for word in named), message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flag", ["--ckpt_path", "--finetune.weights_from"])
def test_checkpoint_of_another_network_is_refused(flag, quick_run, tmp_path, capsys):
    last = quick_run / "checkpoints/last.ckpt"
    message = refusal(capsys, "fit", f"--run_dir={tmp_path}", f"{flag}={last}")
    assert "(4, 1, 3, 3) there and (32, 1, 3, 3) here" in message


def test_digits_are_not_mistaken_for_a_folder_of_images(quick_run, data_root, tmp_path, capsys):
    photos = data_root / "omniglot-py/images_background/Alpha"
    for command in (["fit", f"--run_dir={tmp_path}"], ["test", f"--run={quick_run}"]):
        assert "--config folder" in refusal(capsys, *command, "--data.root", photos)
    assert fit(tmp_path, *QUICK, f"--data.root={data_root}")["test"]["count"] == 359


def test_used_folder_is_left_alone(quick_run, capsys):
    before = read_result(quick_run)
    assert "--resume" in refusal(capsys, "fit", f"--run_dir={quick_run}")
    with FileLock(quick_run / ".lock"):
        assert "still going" in refusal(capsys, "fit", f"--resume={quick_run}")
    assert read_result(quick_run) == before


def test_diverged_run_says_so_and_leaves_no_result(tmp_path, capsys):
    flags = ["--optimizer=SGD", "--optimizer.lr=1e30", "--trainer.logger=false"]
    assert "The loss became" in refusal(capsys, "fit", f"--run_dir={tmp_path}", *QUICK, *flags)
    assert not (tmp_path / "result.json").exists()
