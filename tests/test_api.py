"""`rankpool.fit`, `study` and `load_study`, and whose mistake gets a traceback."""

import pandas as pd
import pytest
import torch
from torch import nn

import rankpool
from rankpool.cli import main
from rankpool.config.settings import read_flags
from rankpool.data import Digits
from rankpool.errors import InputError
from rankpool.tasks import Classifier
from tests.helpers import QUICK, assert_same_run, fit, refusal, run_python
from tests.probes import PlainDigits

SETTINGS = read_flags(QUICK)[0] | {"trainer.logger": False}


def test_fit_is_the_command_and_leaves_the_callers_random_state(tmp_path):
    fit(tmp_path / "command", *QUICK, "--model.pool=mixed")
    before = torch.get_rng_state()
    run = rankpool.fit("digits", SETTINGS | {"model": {"pool": "mixed"}}, run_dir=tmp_path / "a")
    assert torch.equal(torch.get_rng_state(), before)
    assert_same_run(run.path, tmp_path / "command")
    loaded = rankpool.load_run(run.path)
    assert (type(loaded), loaded.result) == (type(run), run.result)
    assert list(run.metrics.epoch) == [0, 1, 2, 3]
    assert set(run.rank_weights.parameter) == {"ratio"}
    assert rankpool.fit(resume=run.path, settings={"trainer.max_epochs": 5}).result["epochs"] == 5


class Fixed(Classifier):
    """Sets an argument of its base class, logs a score, and has a few-shot task's attribute."""

    embed = None

    def __init__(self, **settings):
        super().__init__(global_pool="global_awp", **settings)

    def test_step(self, batch, batch_idx):
        super().test_step(batch, batch_idx)
        self.log("test/ones", 1.0)


def test_a_subclass_is_given_as_itself_and_restored(tmp_path):
    run = rankpool.fit(settings=SETTINGS | {"model": Fixed}, run_dir=tmp_path)
    assert (len(run.result["rank_weights"]["pool2"]), run.result["test"]["ones"]) == (16, 1)
    loaded = rankpool.load_run(tmp_path, plugins=[__name__])
    assert (type(loaded.model), loaded.few_shot, len(loaded.classes)) == (Fixed, False, 10)


def test_a_plain_datamodule_is_trained_on_and_tested_again(tmp_path, capsys):
    run = rankpool.fit(settings=SETTINGS | {"data": PlainDigits}, run_dir=tmp_path)
    assert run.result["test"]["count"] == 300
    main(["test", f"--run={tmp_path}", "--plugins", "tests.probes", "--trainer.accelerator=cpu"])
    assert f"loss {run.result['test']['loss']:.4f}  300 samples" in capsys.readouterr().out
    with pytest.raises(InputError, match="prepared its images"):
        run.predict([])


SCRIPT = """
import rankpool
from torch import nn
from rankpool.tasks import Classifier

print("the script starts")

@rankpool.register_pool("mine")
class Negated(nn.MaxPool2d):
    def forward(self, x):
        return -super().forward(-x)

class Smoothed(Classifier):
    def loss(self, log_probs, labels):
        return super().loss(log_probs, labels) - 0.1 * log_probs.mean()

settings = {settings} | dict(model=Smoothed)
study = rankpool.study(pools=["max", "mine"], seeds=2, settings=settings, out="s", workers=1)
print(study.runs.status.tolist())
"""


def test_a_script_without_a_main_guard_studies_its_own_classes_in_workers(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(settings=SETTINGS))
    done = run_python("script.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the script starts") == 1
    assert done.stdout.endswith(f"{['finished'] * 4}\n")
    study = rankpool.load_study(tmp_path / "s")
    for name, table in {"runs": study.runs, "summary": study.summary}.items():
        written = pd.read_csv(tmp_path / f"s/{name}.csv", float_precision="round_trip")
        pd.testing.assert_frame_equal(
            written.select_dtypes("number").dropna(axis=1),
            table.select_dtypes("number").dropna(axis=1),
        )
    assert list(study.summary.arm) == ["max", "mine"]


class BadInit(Digits):
    def __init__(self, **settings):
        int("mine")


class BadLoad(Digits):
    def load(self):
        open("mine")  # noqa: PTH123, SIM115


class BadLoss(Classifier):
    def loss(self, log_probs, labels):
        return torch.nn.functional.nll_loss(log_probs, labels[1:])


class BadNet(nn.Module):
    def forward(self, x):
        return x @ torch.ones(3)


@pytest.mark.parametrize(
    ("flag", "kind"),
    [
        ("--data={}.BadInit", ValueError),
        ("--data={}.BadLoad", FileNotFoundError),
        ("--model={}.BadLoss", ValueError),
        ("--model.network={}.BadNet", RuntimeError),
    ],
)
def test_a_mistake_in_the_users_code_keeps_its_traceback(flag, kind, tmp_path):
    with pytest.raises(kind) as raised:
        fit(tmp_path, flag.format(__name__))
    assert raised.type is kind
    assert any(
        entry.frame.code.name in ("__init__", "load", "loss", "forward")
        and str(entry.path) == __file__
        for entry in raised.traceback
    )


def test_help_shows_the_settings_of_the_chosen_classes(capsys):
    for flags in (["--config=omniglot", "--help"], ["--data.help", "Omniglot"]):
        with pytest.raises(SystemExit, match="0"):
            main(["fit", *flags])
        text = capsys.readouterr().out
        assert all(f"--{key}" in text for key in ("data.n_way", "trainer.max_steps", "run_dir"))
    assert "goes after --config" in refusal(capsys, "fit", "omniglot")
