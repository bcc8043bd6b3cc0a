import pytest
from scipy import stats

import rankpool
from rankpool import api
from rankpool.cli import main
from rankpool.config.settings import read_flags
from tests.helpers import read_result, read_rows, refusal
from tests.miniatures import OMNIGLOT_FLAGS
from tests.studies.helpers import made_up_study

pytestmark = pytest.mark.xdist_group("episodes")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, data_root):
    settings = read_flags(OMNIGLOT_FLAGS)[0] | {
        "data": {"root": data_root, "n_query": 8},
        "model": {"network_options.width": 8, "cosine_scale": 100},
        "trainer": {"max_epochs": 1, "logger": False, "accelerator": "cpu"},
    }
    out = tmp_path_factory.mktemp("episodes") / "study"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rankpool.studies.report.write_figures", lambda analysis, folder: {})
        rankpool.study("omniglot", pools="avg", seeds=2, settings=settings, out=out, workers=0)
    return out


def test_a_run_has_its_own_score_at_its_own_shape_and_intervals_over_episodes(folder, capsys):
    run = folder / "runs/avg/seed1"
    main(["episodes", f"--run={run}", "--ways=4,2", "--shots=1,2"])
    (out,) = run.glob("episodes/*")
    rows, own = read_rows(out / "episodes.csv"), read_result(run)["test"]
    assert [row["ways"] + row["shots"] for row in rows] == ["21", "22", "41", "42"]
    assert float(rows[2]["accuracy"]) == own["accuracy"]
    assert float(rows[2]["ci_high"]) == pytest.approx(own["accuracy"] + own["accuracy_ci95"])
    runs = read_rows(out / "episode_runs.csv")
    assert [row["queries"] for row in runs] == ["4", "4", "8", "8"]
    assert len({row["loss"] for row in runs}) == 4
    cell = f"{100 * own['accuracy']:.2f} ± {100 * own['accuracy_ci95']:.2f}"
    assert cell in capsys.readouterr().out
    assert cell in (out / "episodes.md").read_text()
    assert cell.replace("±", r"$\pm$") in (out / "episodes.tex").read_text()


def test_a_study_has_t_intervals_over_its_seeds(folder, tmp_path):
    (row,) = api.episodes(folder, [4], [1], out=tmp_path).itertuples()
    scores = [read_result(run)["test"]["accuracy"] for run in folder.glob("runs/avg/*")]
    assert scores[0] != scores[1]
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert (row.seeds, row.ci_low, row.ci_high) == pytest.approx((2, *expected))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shots=1"], "20-way 1-shot: 20-way episodes need 20 classes"),
        (["--ways=4", "--shots=1", "--data.split_seed=1"], "has learnt from"),
        (["--data.n_way=3"], "give --ways"),
        (["--shots=0"], "shots must be a positive integer"),
    ],
)
def test_refusals(folder, flags, message, capsys):
    assert message in refusal(capsys, "episodes", f"--study={folder}", *flags)
    assert not (folder / "episodes").exists()


def test_a_classification_study_is_refused(tmp_path, capsys):
    made_up_study(tmp_path, [("max", {}, [0.9])])
    assert "no finished few-shot run" in refusal(capsys, "episodes", f"--study={tmp_path}")
