import html
import json
import re
import shutil
import subprocess

import pandas as pd
import pytest
from scipy import stats

from rankpool.cli import main
from rankpool.studies.analysis import Analysis
from rankpool.studies.folder import Study
from rankpool.studies.report import prose, score_figures
from rankpool.studies.report.markup import Table, as_latex, latex_text, markdown_text
from tests.helpers import read_rows, refusal, run_python
from tests.studies.helpers import made_up_study

pytestmark = pytest.mark.xdist_group("study report")
BASE = [0.90, 0.91, 0.92, 0.905]
AHEAD = [0.921, 0.93, 0.942, 0.924]
ODD_NAMES = ["=1+1", "<script>x</script> & |", r"[_$a^b$ \input{x} 5% #~", "é \u03b1 日本\n😀"]


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """The report's own process, which says at its end whether it loaded torch."""
    cells = [("max", {}, BASE), ("awp", {"optimizer.lr": 0.001}, AHEAD)]
    cells += [("awp", {"optimizer.lr": 0.1}, [0.5, "diverged", "failed", "unfinished"])]
    cells += [(name, {}, [0.91, 0.9 + n / 200, 0.92, 0.9]) for n, name in enumerate(ODD_NAMES)]
    path = made_up_study(tmp_path_factory.mktemp("study"), cells)
    code = "import sys, rankpool.cli; rankpool.cli.main(); sys.exit('torch' in sys.modules)"
    done = run_python(
        "-W", "error::UserWarning", "-W", "ignore::DeprecationWarning", "-c", code, "report", path
    )
    assert done.returncode == 0, done.stderr
    return path


def test_the_summary_is_what_scipy_makes_of_runs_csv(reported):
    runs, summary = (pd.read_csv(reported / name) for name in ("runs.csv", "summary.csv"))
    assert list(runs)[:6] == [
        *("arm", "seed", "val_accuracy", "test_accuracy", "test_loss", "optimizer.lr")
    ]
    assert (
        ", ".join(list(summary)[:9]) == "arm, n, mean, sd, diff, ci_low, ci_high, p_holm, verdict"
    )
    for prefix, column in (("", "test_accuracy"), ("loss_", "test_loss")):
        table = runs[runs.chosen].pivot_table(column, "seed", "arm")
        tests = {arm: stats.ttest_rel(table[arm], table["max"]) for arm in summary.arm[1:]}
        ordered = sorted(test.pvalue for test in tests.values())
        for row in summary[1:].to_dict("records"):
            arm, test = table[row["arm"]], tests[row["arm"]]
            holm = max((5 - i) * p for i, p in enumerate(ordered) if p <= test.pvalue)
            expected = [arm.mean(), arm.std(), *test.confidence_interval(), min(1, holm)]
            names = ("mean", "sd", "ci_low", "ci_high", "p_holm")
            assert [row[prefix + name] for name in names] == pytest.approx(expected)
    awp = summary.set_index("arm").loc["awp"]
    assert (awp.verdict, awp.loss_verdict) == ("better", "better")
    assert awp.gain_mean == pytest.approx(sum(AHEAD) / 4 - 0.8)


def test_every_figure_is_written_twice_and_embedded(reported):
    names = "cost curves differences final_weights grid_optimizer_lr positions pretrained shifts"
    names = [*names.split(), "trajectories"]
    for suffix, magic in (("png", b"\x89PNG"), ("pdf", b"%PDF")):
        files = sorted(reported.glob(f"figures/*.{suffix}"))
        assert [file.stem for file in files] == names
        assert all(file.read_bytes().startswith(magic) for file in files)
    sources = re.findall(r'(?:src|href)="(.{5})', (reported / "report.html").read_text())
    assert sources == ["data:"] * len(names)


def test_runs_without_a_score_are_shown(reported):
    rows = [row for row in read_rows(reported / "runs.csv") if row["optimizer.lr"] == "0.1"]
    assert [row["status"] for row in rows] == ["finished", "diverged", "failed", "unfinished"]
    assert "1 of 4 runs finished; seed(s) 1 diverged" in (reported / "report.html").read_text()


def test_names_stay_text(reported):
    page = (reported / "report.html").read_text()
    assert "<script" not in page
    assert "<b>" not in page
    assert all(name in html.unescape(page) for name in ODD_NAMES)
    arms = [row["arm"] for row in read_rows(reported / "summary.csv")]
    assert arms[2:] == ["'=1+1", *ODD_NAMES[1:]]
    first_table = (reported / "table.md").read_text().split("\n\n")[1].splitlines()
    assert [len(re.findall(r"(?<!\\)\|", line)) for line in first_table] == [8] * 8


def test_escapes():
    assert latex_text(r"[a_b] 5% \x--{é}") == r"{}[a\_b] 5\% \textbackslash{}x-{}-\{é\}"
    assert markdown_text("a_b _c_ *d* [e](f) <g>|") == r"a_b \_c\_ \*d\* [e\](f) \<g>\|"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles_with_any_character(reported, tmp_path, packages):
    characters = " ".join(latex_text(chr(code)) for code in range(0x2200))
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}"
        + as_latex([Table("Many", ["Arm"], [["a"]] * 3, wraps=True)] * 120)
        + f"{(reported / 'table.tex').read_text()}\n{characters.replace(' ', chr(10))}\n"
        + r"\end{document}"
    )
    command = ["pdflatex", "-draftmode", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert done.returncode == 0, re.findall(r"^!.*", done.stdout, re.MULTILINE)


def test_grid_values_are_chosen_on_validation_data_and_shared_seeds(tmp_path):
    cells = [
        ("awp", {"lr": 1}, [(0.90, 0.99), (0.99, 0.99)]),  # best on test, and on a lucky seed
        ("awp", {"lr": 2}, [(0.91, 0.5), "failed"]),
        ("awp", {"lr": 3}, [(0.99, 0.99), "diverged"]),
    ]
    assert Analysis(made_up_study(tmp_path, cells)).chosen["awp"].cell.grid == {"lr": 2}


def test_an_arm_that_diverged_cannot_win_on_its_other_seeds(tmp_path):
    path = made_up_study(tmp_path, [("max", {}, [*BASE, 0.9]), ("awp", {}, [*AHEAD, "diverged"])])
    assert Analysis(path).verdicts["awp"].verdict == "inconclusive"
    assert Analysis(path, baseline="awp").verdicts["max"].verdict == "inconclusive"
    (sentence,) = prose.verdicts(Analysis(path))
    assert sentence.endswith(prose.CAVEATS["divergence"])
    assert "rules out" not in sentence


@pytest.mark.usefixtures("no_figures")
def test_a_later_look_is_stricter_and_every_table_says_why(tmp_path, capsys):
    ahead = [0.91, 0.93, 0.935, 0.925]
    made_up_study(tmp_path, [("max", {}, [*BASE, 0.9]), ("awp", {}, [*ahead, "unfinished"])])
    assert Analysis(tmp_path).verdicts["awp"].verdict == "better"
    study = Study.read(tmp_path)
    study.looks = {"max": [3, 5], "awp": [3, 5]}
    study.write()
    main(["report", str(tmp_path)])
    printed, reason = capsys.readouterr().out, prose.CAVEATS["correction"]
    low, high = stats.ttest_rel(ahead, BASE).confidence_interval(0.995)
    ruled_out = (
        f"a gain of more than {100 * high:.2f} points and a drop of more than {-100 * low:.2f}"
    )
    assert f"4 seeds, look 2). {reason} The data rules out {ruled_out}" in printed
    assert "provisional" in printed
    for name in ("table.md", "table.tex"):
        text = (tmp_path / name).read_text()
        # Accuracy, loss and both shifts, in three tables.
        assert (text.count("inconclusive (correction)"), text.count(reason)) == (4, 3)
    assert (tmp_path / "report.html").read_text().count(reason) == 4
    awp = pd.read_csv(tmp_path / "summary.csv").iloc[1]
    assert (awp.look, awp.verdict, awp.loss_caveat) == (2, "inconclusive", "correction")
    assert (awp.bound_low, awp.bound_high) == pytest.approx((low, high))
    assert awp.p_adjusted == pytest.approx(10 * awp.p_holm)


def test_a_verdict_comes_with_the_bound_on_its_own_side(tmp_path):
    path = made_up_study(tmp_path, [("max", {}, BASE), ("awp", {}, AHEAD)])
    bound = f"{100 * stats.ttest_rel(AHEAD, BASE).confidence_interval(0.96).high:.2f}"
    for baseline, change in {"max": "gain", "awp": "drop"}.items():
        (sentence,) = prose.verdicts(Analysis(path, baseline))
        assert sentence.endswith(f"). The data rules out a {change} of more than {bound} points.")


@pytest.mark.usefixtures("no_figures")
def test_another_baseline_and_another_folder(reported, tmp_path, capsys):
    main(["report", str(reported), "--baseline=awp", f"--out={tmp_path}"])
    assert "max is worse than awp" in capsys.readouterr().out
    assert read_rows(tmp_path / "summary.csv")[0]["arm"] == "awp"
    assert "There is no arm 'x'" in refusal(capsys, "report", reported, "--baseline=x")


def test_a_study_with_no_finished_run_has_a_report(tmp_path, capsys):
    made_up_study(tmp_path, [("max", {}, ["unfinished"]), ("awp", {}, ["failed"])])
    main(["report", str(tmp_path)])
    assert "no seed has a test score for both" in capsys.readouterr().out
    assert [row["n"] for row in read_rows(tmp_path / "summary.csv")] == ["0", "0"]


def test_a_sweeps_single_seeds_and_scattered_values_are_drawn(tmp_path):
    grids = [{"init": [1 - n / 10, n / 10], "rate": 0.1**n} for n in (1, 2, 3)]
    main(["report", str(made_up_study(tmp_path, [("awp", grid, [0.9]) for grid in grids]))])
    assert {file.stem for file in tmp_path.glob("figures/grid*")} == {"grid_init", "grid_rate"}
    assert read_rows(tmp_path / "runs.csv")[0]["init"] == "[0.9, 0.1]"


@pytest.mark.parametrize(("last", "lowest_shown"), [(0.1, range(85, 91)), (0.85, range(80, 85))])
def test_a_collapsed_run_does_not_flatten_the_grid_figure(tmp_path, last, lowest_shown):
    cells = [("awp", {"lr": lr}, [value]) for lr, value in enumerate([*BASE, *AHEAD, last])]
    drawn = score_figures.grid(Analysis(made_up_study(tmp_path, cells)), "lr")
    assert int(drawn.figure.axes[0].get_ylim()[0]) in lowest_shown
    assert ("off the scale" in drawn.caption) == (last == 0.1)


def test_unlike_damaged_and_newer_folders_are_refused(tmp_path, capsys):
    assert "no study.json" in refusal(capsys, "report", tmp_path)
    made_up_study(tmp_path, [("max", {}, BASE)])
    config = tmp_path / "runs/max/seed2/config.yaml"
    config.write_text(config.read_text().replace("max_epochs: 3", "max_epochs: 9"))
    assert "trainer.max_epochs is 9" in refusal(capsys, "report", tmp_path)
    (tmp_path / "runs/max/seed1/result.json").write_text("{")
    assert "seed1/result.json" in refusal(capsys, "report", tmp_path)
    (tmp_path / "study.json").write_text(json.dumps({"format": 3}))
    assert "has format 3" in refusal(capsys, "report", tmp_path)


def test_help_does_not_load_torch():
    code = """if True:
        import contextlib, sys, rankpool.cli
        for command in ("study", "sweep", "report"):
            with contextlib.suppress(SystemExit):
                rankpool.cli.main([command, "--help"])
        print("torch" in sys.modules)
    """
    output = run_python("-c", code).stdout
    assert "paper_omniglot" in output
    assert output.endswith("False\n")
