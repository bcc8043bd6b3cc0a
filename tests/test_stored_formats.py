"""What a release wrote must open in every later one. Never write `stored/` anew: add to it."""

import json
import shutil
from pathlib import Path

import pytest

from rankpool import load_run
from rankpool.cli import main
from rankpool.config.files import as_yaml, read_yaml
from tests.helpers import fit, read_result, read_rows, refusal, resolved

STORED = Path(__file__).parent / "stored"
# Its AWP runs have the Gaussian start and the optimizer's rate, which were the defaults.
ONE_PHASE = STORED / "format1_one_phase"
DEFAULT_START = [8 / 15, 4 / 15, 2 / 15, 1 / 15]


@pytest.fixture(params=["format1", "format1_one_phase", "format2"])
def study(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "study")


def continue_study(study, *flags):
    own = json.loads((study / "study.json").read_text())["plan"]["flags"]
    main(["study", f"--out={study}", "--workers=0", "--accept_code", *own, *flags])


def test_run_scores_as_it_did(study):
    run = study / "runs/awp/seed0"
    main(["test", f"--run={run}", "--trainer.accelerator=cpu"])
    (scores,) = run.glob("tests/*/scores.json")
    found, stored = json.loads(scores.read_text())["test"], read_result(run)["test"]
    assert found["loss"] == pytest.approx(stored["loss"], rel=1e-4)
    assert load_run(run).classes == tuple("0123456789")


def test_run_continues(study):
    run = study / "runs/awp/seed0"
    before = read_rows(run / "metrics.csv")
    main(["fit", f"--resume={run}", "--accept_code", f"--trainer.max_epochs={len(before) + 1}"])
    *earlier, added = read_rows(run / "metrics.csv")
    assert [{name: row[name] for name in before[0]} for row in earlier] == before
    assert float(added["train/loss"]) < float(before[-1]["train/loss"])


def test_study_takes_another_seed_and_says_what_it_cannot_check(study, capsys):
    saved = json.loads((study / "study.json").read_text())
    continue_study(study, "--pools=max,awp", "--seeds=3")
    assert [row["n"] for row in read_rows(study / "summary.csv")] == ["3", "3"]
    assert ("4 run(s) have no fingerprints" in capsys.readouterr().out) == (saved["format"] == 1)


def test_study_gives_its_summary_again(study, tmp_path):
    main(["report", str(study), f"--out={tmp_path / 'again'}"])
    found, stored = (read_rows(folder / "summary.csv")[1] for folder in (tmp_path / "again", study))
    for column in ("mean", "diff", "ci_low", "p_holm"):
        assert float(found[column]) == pytest.approx(float(stored[column]))


def start_and_rate(run):
    rows = read_rows(run / "rank_weights.csv")
    start = [float(row["value"]) for row in rows if row["epoch"] == "-1"]
    return [*start, float(read_rows(run / "metrics.csv")[0]["lr/pool"])]


@pytest.mark.parametrize("stored", ["format1", "format1_one_phase", "format2"])
def test_a_config_repeats_its_run_from_anywhere(stored, tmp_path):
    run = STORED / stored / "runs/awp/seed1"
    fit(tmp_path / "a", f"--config={shutil.copy(run / 'config.yaml', tmp_path / 'mine.yaml')}")
    fit(tmp_path / "b", f"--config={tmp_path / 'a/config.yaml'}")
    for again in "ab":
        assert start_and_rate(tmp_path / again) == pytest.approx(start_and_rate(run))


def test_a_study_keeps_the_defaults_that_it_began_with(tmp_path, capsys):
    study = shutil.copytree(ONE_PHASE, tmp_path / "study")
    continue_study(study, "--pools=max,awp", "--seeds=2")
    shutil.rmtree(study / "runs/awp")  # so that no config of format 1 is left to tell
    continue_study(study, "--pools=max,awp", "--seeds=2")
    expected = start_and_rate(ONE_PHASE / "runs/awp/seed1")
    assert start_and_rate(study / "runs/awp/seed1") == pytest.approx(expected)

    (tmp_path / "s.yaml").write_text("arms: {new: {model.pool: awp}}")
    continue_study(study, str(tmp_path / "s.yaml"), "--seeds=2")
    assert start_and_rate(study / "runs/new/seed1") == pytest.approx(
        [*DEFAULT_START, *DEFAULT_START, 0.1]
    )
    recipe = (study / "table.md").read_text(encoding="utf-8").replace("\\", "")
    assert "init=gaussian [awp]" in recipe
    assert "0.1 for the pooling's parameters [new]" in recipe

    with pytest.raises(SystemExit):
        continue_study(study, "--pools=awp", "--model.pool_lr=auto")
    assert "model.pool_lr was null and is now auto" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("edit", "start"),
    [
        ({}, "gaussian"),
        ({"pool_options": {"sharing": "channel"}}, "gaussian"),
        ({"pool_options": {"init": "avg"}}, "avg"),
        ({"pool": "ordinal"}, None),
        ({"network": "torchvision/resnet18"}, None),  # it starts near what it replaces
    ],
)
def test_only_a_start_that_was_gaussian_is_written_in(edit, start, tmp_path):
    saved = read_yaml(ONE_PHASE / "runs/awp/seed0/config.yaml")
    saved["model"]["init_args"] |= edit
    (tmp_path / "c.yaml").write_text(as_yaml(saved))
    assert resolved(f"--config={tmp_path / 'c.yaml'}").flat.get("model.pool_options.init") == start


def test_a_config_of_a_later_format_is_refused(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text("format: 3")
    assert "has format 3" in refusal(capsys, "fit", f"--config={tmp_path / 'c.yaml'}")
