"""Someone else's run folder runs no code until the user asks for it."""

import shutil
import sys

import pytest
import yaml

from rankpool.cli import main
from tests.helpers import QUICK, fit, refusal

pytestmark = pytest.mark.usefixtures("scratch_registry")
MODULE = "plugin_under_test"
CODE = """
from pathlib import Path
from lightning.pytorch import Callback

Path("imported").touch()

class Hook(Callback):
    pass
"""
EDITS = {
    "plugins": {"plugins": [f"{MODULE}.py"]},
    "class": {"trainer.callbacks": [{"class_path": f"{MODULE}.Hook"}]},
    "class as text": {"trainer.callbacks+": f"{MODULE}.Hook"},
    "lower case": {"trainer.callbacks": f"{MODULE}.hook"},
    "function": {"trainer.callbacks": [{"class_path": "LambdaCallback", "setup": f"{MODULE}.f"}]},
    "number": {"optimizer.lr": f"{MODULE}.Rate"},
    "data": {"data": f"{MODULE}.Data"},
    "network": {"model.network": f"{MODULE}.Net"},
    "option": {"model.network_options.widths": [{"class_path": f"{MODULE}.Hook"}]},
    "base": {"extends": "base.yaml"},
}


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("honest"), *QUICK)
    return folder


def edited(honest, tmp_path, monkeypatch, edit):
    run = shutil.copytree(honest, tmp_path / "run")
    monkeypatch.chdir(run)
    monkeypatch.syspath_prepend(run)
    (run / f"{MODULE}.py").write_text(CODE)
    (run / "base.yaml").write_text(f"plugins: [{MODULE}.py]")
    config = yaml.safe_load((run / "config.yaml").read_text()) | EDITS[edit]
    (run / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return run


@pytest.mark.parametrize("edit", EDITS)
def test_code_that_a_config_names_is_refused(edit, honest, tmp_path, monkeypatch, capsys):
    run = edited(honest, tmp_path, monkeypatch, edit)
    for command in (["test", "--run"], ["validate", "--run"], ["fit", "--resume"]):
        assert MODULE in refusal(capsys, *command, run).partition("add --plugins")[2]
    assert MODULE not in sys.modules
    assert not (run / "imported").exists()


@pytest.mark.parametrize("edit", ["plugins", "class"])
def test_it_runs_on_request(edit, honest, tmp_path, monkeypatch):
    run = edited(honest, tmp_path, monkeypatch, edit)
    main(["validate", f"--run={run}", "--plugins", f"{MODULE}.py", "--trainer.accelerator=cpu"])
    assert (run / "imported").exists()
