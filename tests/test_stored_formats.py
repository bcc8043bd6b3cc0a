"""What a release wrote must open in every later one. Never write `stored/` anew: add to it."""

import json
import shutil
from pathlib import Path

import pytest

from rankpool import load_run
from rankpool.cli import main
from tests.helpers import read_result, read_rows


@pytest.fixture(params=["format1", "format2"])
def study(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored" / request.param, tmp_path / "study")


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
    main(["fit", f"--resume={run}", "--accept_code", "--trainer.max_epochs=4"])
    *earlier, added = read_rows(run / "metrics.csv")
    assert [{name: row[name] for name in before[0]} for row in earlier] == before
    assert float(added["train/loss"]) < float(before[-1]["train/loss"])


def test_study_takes_another_seed_and_says_what_it_cannot_check(study, capsys):
    saved = json.loads((study / "study.json").read_text())
    main(
        [
            "study",
            f"--out={study}",
            "--pools=max,awp",
            "--seeds=3",
            "--workers=0",
            "--accept_code",
            *saved["plan"]["flags"],
        ]
    )
    assert [row["n"] for row in read_rows(study / "summary.csv")] == ["3", "3"]
    assert ("4 run(s) have no fingerprints" in capsys.readouterr().out) == (saved["format"] == 1)


def test_study_gives_its_summary_again(study, tmp_path):
    main(["report", str(study), f"--out={tmp_path / 'again'}"])
    found, stored = (read_rows(folder / "summary.csv")[1] for folder in (tmp_path / "again", study))
    for column in ("mean", "diff", "ci_low", "p_holm"):
        assert float(found[column]) == pytest.approx(float(stored[column]))
