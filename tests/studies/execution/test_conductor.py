import shutil

import pytest
import yaml

from rankpool.cli import main
from rankpool.config.files import shipped_names
from rankpool.config.settings import read_flags
from rankpool.runs.fit import Training
from rankpool.studies.execution.launch import execute_study
from rankpool.studies.folder import claimed
from rankpool.studies.study_file import create_plan
from tests.helpers import QUICK, read_result, read_rows, refusal
from tests.miniatures import OMNIGLOT_FLAGS
from tests.studies.helpers import IN_PROCESS, study, study_args, write_yaml

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.xdist_group("studies")]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "study"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rankpool.studies.report.write_figures", lambda analysis, folder: {})
        study(folder, "--pools=max,awp", "--seeds=1")
    return folder


@pytest.fixture
def begun(first, tmp_path):
    return shutil.copytree(first, tmp_path / "moved")


def statuses(folder):
    return {(row["arm"], int(row["seed"])): row["status"] for row in read_rows(folder / "runs.csv")}


def test_runs_are_named_and_grouped_for_wandb(first):
    wandb = yaml.safe_load((first / "runs/awp/seed0/config.yaml").read_text())["wandb"]
    assert (wandb["group"], wandb["name"]) == ("digits/study", "awp seed 0")


def test_more_seeds_and_arms_add_only_what_is_missing(begun, capsys):
    before = (begun / "runs/awp/seed0/result.json").stat().st_mtime_ns
    study(begun, "--pools=max,awp", "--seeds=2")
    assert "2 of 4 run(s) to do" in capsys.readouterr().out
    study(begun, "--pools=avg", "--seeds=1")
    assert (begun / "runs/awp/seed0/result.json").stat().st_mtime_ns == before
    summary = [(row["arm"], row["n"], row["verdict"]) for row in read_rows(begun / "summary.csv")]
    assert summary == [("max", "2", "baseline"), ("awp", "2", "inconclusive"), ("avg", "1", "")]
    assert read_result(begun / "runs/awp/seed1")["seed"] == 1


@pytest.mark.parametrize("asked", [["--pools=max,awp", "--seeds=2"], ["--pools=avg"]])
def test_a_changed_config_is_refused_whichever_runs_are_asked_for(begun, capsys, asked):
    files = sorted(begun.rglob("*"))
    message = refusal(capsys, *study_args(begun, *asked), "--trainer.max_epochs=5")
    assert "trainer.max_epochs was 4 and is now 5" in message
    assert sorted(begun.rglob("*")) == files


def test_the_thread_count_stays_as_it_began(begun, capsys):
    assert "began with --threads 1" in refusal(capsys, *study_args(begun), "--threads=2")


def test_a_bad_last_arm_is_refused_before_the_first_run(tmp_path, capsys):
    message = refusal(capsys, *study_args(tmp_path / "out", "--pools=max,awq"))
    assert "The arm awq cannot run" in message
    assert not (tmp_path / "out").exists()


def test_folders_in_use_are_refused(tmp_path, begun, capsys):
    assert "is not a study's folder" in refusal(capsys, *study_args(tmp_path))
    with claimed(begun):
        assert "still going" in refusal(capsys, *study_args(begun))


def test_a_failed_run_is_shown_and_retried_and_a_diverged_one_only_shown(tmp_path, monkeypatch):
    arms = {"max": None, "wild": {"optimizer.lr": 1e30}}
    file, out = write_yaml(tmp_path / "s.yaml", {"arms": arms, "seeds": 1}), tmp_path / "out"
    execute, calls = Training.execute, []

    def failing_once(training, pretrained):
        calls.append(training)
        if len(calls) == 1:
            raise MemoryError("no room")
        return execute(training, pretrained)

    monkeypatch.setattr(Training, "execute", failing_once)
    with pytest.raises(SystemExit, match=r"1 run.s. failed.*MemoryError: no room"):
        study(out, file)
    assert statuses(out) == {("max", 0): "failed", ("wild", 0): "diverged"}
    study(out, file)
    assert statuses(out) == {("max", 0): "finished", ("wild", 0): "diverged"}
    assert len(calls) == 3


def test_an_arm_takes_frozen_weights_from_another_arms_run_of_the_same_seed(tmp_path, capsys):
    taken = {"finetune.pool_weights_from": "arm:awp", "model.pool_options.frozen": True}
    file = write_yaml(tmp_path / "s.yaml", {"arms": {"frozen": taken, "awp": None}, "seeds": 2})
    study(tmp_path / "out", file)
    frozen, learned = (
        [read_result(tmp_path / f"out/runs/{arm}/seed{seed}")["rank_weights"] for seed in (0, 1)]
        for arm in ("frozen", "awp")
    )
    assert frozen == learned
    assert frozen[0] != frozen[1]
    study((tmp_path / "out").rename(tmp_path / "moved"), file)
    assert "All 4 run(s) are done" in capsys.readouterr().out
    alone = study_args(tmp_path / "moved", file, "--pools=frozen", "--seeds=3")
    assert "starts from awp, seed 2, which has not run" in refusal(capsys, *alone)


def test_weights_that_will_not_fit_are_refused_before_their_source_runs(tmp_path, capsys):
    arms = {"max": None, "taken": {"finetune.pool_weights_from": "arm:max"}}
    file = write_yaml(tmp_path / "s.yaml", {"arms": arms})
    assert "The arm taken cannot run" in refusal(capsys, *study_args(tmp_path / "out", file))


def test_a_study_that_skips_the_test_reports_its_validation_scores(tmp_path, capsys):
    flags = ["--grid=finetune.lr=0,0.01", "--trainer.limit_test_batches=0"]
    study(tmp_path, "--pools=awp", "--seeds=1", *flags)
    printed, rows = capsys.readouterr().out, read_rows(tmp_path / "runs.csv")
    assert "so there is no verdict" in printed
    assert "limit_test_batches" not in printed
    for row in rows:
        assert not row["test_accuracy"]
        for text in (printed, (tmp_path / "table.md").read_text()):
            assert f"{float(row['val_loss']):.4f}" in text


def test_several_devices_for_one_run_are_refused(tmp_path, capsys):
    args = study_args(tmp_path / "out", "--trainer.devices=2")
    assert "each run one device" in refusal(capsys, *args)


def test_a_dry_run_lists_the_missing_runs_and_trains_nothing(begun, capsys):
    main(["study", "--pools=max", "--seeds=2", "--dry_run", f"--out={begun}", *IN_PROCESS, *QUICK])
    assert "max, seed 1\n1 of 2 run(s) are missing" in capsys.readouterr().out
    assert not (begun / "runs/max/seed1").exists()


PAPER = {
    "paper_cifar10_finetune": (
        ["max", "awp_exact_max", "awp"],
        ["--trainer.max_epochs=2", "--finetune.start_epoch=1", "--lr_scheduler.milestones=[8,16]"],
    ),
    "paper_fashion_mnist": (
        ["max", "avg", "strided", "awp", "awp_default"],
        ["--grid=optimizer.lr=1e-3"],
    ),
    "paper_omniglot": (
        ["max", "avg", "awp", "awp_default"],
        [*OMNIGLOT_FLAGS, "--lr_scheduler.step_size=2"],
    ),
    "paper_cifar10_resnet18": (
        ["original", "dense_max", "dense_avg", "dense_awp", "dense_awp_default", "global_awp"],
        ["--model.network_options.width=2"],
    ),
}


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_studies_run_when_shortened(name, tmp_path, data_root):
    arms, flags = PAPER[name]
    shared = [f"--out={tmp_path}", f"--data.root={data_root}", "--trainer.max_epochs=1"]
    main(["study", name, "--seeds=1", *shared, *flags, *IN_PROCESS])
    assert statuses(tmp_path) == {(arm, 0): "finished" for arm in arms}
    assert "Shortened: " in (tmp_path / "report.html").read_text()
    weights = {
        row["arm"]: read_result(tmp_path / row["folder"])["rank_weights"]
        for row in read_rows(tmp_path / "runs.csv")
    }
    if name == "paper_cifar10_finetune":
        assert weights["awp_exact_max"]["pool1"] == [1, 0, 0, 0] != weights["awp"]["pool1"]
        assert all(row["gain_mean"] for row in read_rows(tmp_path / "summary.csv"))
    if name == "paper_cifar10_resnet18":
        assert [len(weights[arm]) for arm in arms] == [0, 0, 0, 7, 7, 1]
    for arm in (arm for arm in arms if f"{arm}_default" in arms):
        papers, ours = (next(tmp_path.glob(f"runs/{a}/**/seed0")) for a in (arm, f"{arm}_default"))
        assert "init: gaussian" in (papers / "config.yaml").read_text()
        assert [read_result(run)["pool_lr"] for run in (papers, ours)] == [None, 0.1]


@pytest.mark.usefixtures("scratch_registry")
@pytest.mark.parametrize("name", sorted(set(shipped_names("study")) - set(PAPER)))
def test_every_arm_of_the_other_shipped_studies_is_accepted(name, tmp_path, data_root, capsys):
    plan = create_plan(name, flags={"data.root": data_root, "trainer.accelerator": "cpu"})
    for experiment, own in plan.experiments.items():
        if experiment.startswith("omniglot"):
            own |= read_flags([*OMNIGLOT_FLAGS, "--data.n_query=4"])[0]
    execute_study(plan, tmp_path, dry_run=True, workers=0)
    runs = sum(len(cell.seeds) for cell in plan.cells)
    assert f"{runs} of {runs} run(s) are missing" in capsys.readouterr().out


def test_the_fashion_mnist_study_has_the_papers_rates():
    rates = {cell.grid["optimizer.lr"] for cell in create_plan("paper_fashion_mnist").cells}
    assert rates == {1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2}
