"""A study never mixes runs that were made from different things."""

import json
import sys

import pytest

from rankpool import load_study
from rankpool.cli import main
from rankpool.errors import InputError
from rankpool.pooling import registry
from tests.helpers import QUICK, fit, read_result, refusal
from tests.studies.helpers import study, study_args, write_yaml

pytestmark = pytest.mark.usefixtures("no_figures", "scratch_registry")
PLUGIN = """
from torch import nn
from rankpool import register_pool
from plugin_under_test_helper import scaled

@register_pool("idea")
class Idea(nn.MaxPool2d):
    def __init__(self, kernel_size, stride, gain={gain}):
        super().__init__(kernel_size, stride)
{comment}
    def forward(self, x):
        return scaled(super().forward(x))
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Write the plugin, and forget its last version as a new process would."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(factor=1, gain=1, comment=""):
        (tmp_path / "plugin_under_test.py").write_text(PLUGIN.format(gain=gain, comment=comment))
        helper = f"def scaled(x):\n    return {factor} * x"
        (tmp_path / "plugin_under_test_helper.py").write_text(helper)
        registry._methods.pop("idea", None)
        for name in ("plugin_under_test", "plugin_under_test_helper"):
            sys.modules.pop(name, None)
        return [f"--plugins={tmp_path / 'plugin_under_test.py'}"]

    return write


def test_an_edited_plugin_outdates_only_the_arms_that_use_it(edit, tmp_path, capsys):
    out, arms = tmp_path / "out", ["--pools=max,idea", "--seeds=1"]
    study(out, *edit(factor=0), *arms)
    broken, kept = (read_result(out / f"runs/{arm}/seed0") for arm in ("idea", "max"))
    study(out, *edit(factor=0, comment="    # A remark.\n"), *arms)
    message = refusal(capsys, *study_args(out, *edit(factor=1), *arms))
    assert "1 run(s)" in message
    assert "idea: the code of plugin_under_test_helper has changed" in message
    study(out, *edit(factor=1), *arms, "--redo")
    assert read_result(out / "runs/max/seed0") == kept
    assert read_result(out / "runs/idea/seed0")["test"] == kept["test"] != broken["test"]
    assert [read_result(path) for path in out.glob("superseded/*/runs/idea/seed0")] == [broken]
    changed_default = study_args(out, *edit(gain=2), *arms, "--accept_code")
    assert "the default of idea.gain was 1 and is now 2" in refusal(capsys, *changed_default)


def test_an_edit_to_the_package_can_be_accepted_and_the_report_says_so(tmp_path, capsys):
    study(tmp_path, "--pools=max", "--seeds=1")
    file = tmp_path / "runs/max/seed0/made_from.json"
    saved = json.loads(file.read_text())
    saved["code"]["rankpool/tasks"] = ["an earlier version"]
    file.write_text(json.dumps(saved))
    args = study_args(tmp_path, "--pools=max", "--seeds=2")
    assert "the code of rankpool/tasks has changed" in refusal(capsys, *args)
    main([*args, "--accept_code"])
    assert "rankpool/tasks was edited" in (tmp_path / "report.html").read_text()
    main(args)
    assert json.loads((tmp_path / "study.json").read_text())["looks"] == {"max": [1, 2]}
    saved["code"]["rankpool/tasks"] = ["edited while the study ran"]
    file.write_text(json.dumps(saved))
    with pytest.raises(InputError, match="cannot be compared"):
        load_study(tmp_path)


def test_a_resumed_run_takes_edited_code_only_on_request(edit, tmp_path, capsys):
    fit(run := tmp_path / "run", *QUICK, *edit(), "--model.pool=idea")
    resume = ["fit", f"--resume={run}", *edit(factor=2)]
    assert "plugin_under_test_helper has changed" in refusal(capsys, *resume)
    main([*resume, "--accept_code"])
    code = json.loads((run / "made_from.json").read_text())["code"]
    assert len(code["plugin_under_test_helper"]) == 2


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_one_changed_label_is_noticed(split, tmp_path, monkeypatch, capsys):
    from rankpool.data import Digits

    study(tmp_path, "--pools=max", "--seeds=1")
    load = Digits.load

    def mended(self):
        splits = load(self)
        getattr(splits, split).labels[0] ^= 1
        return splits

    monkeypatch.setattr(Digits, "load", mended)
    for command in (
        study_args(tmp_path, "--pools=avg"),
        ["fit", f"--resume={tmp_path}/runs/max/seed0"],
    ):
        assert f"the {split}" in refusal(capsys, *command)


def test_a_grid_cannot_choose_its_validation_data(tmp_path, capsys):
    args = study_args(tmp_path / "out", "--pools=max", "--grid=data.split_seed=0,1")
    assert "different validation data" in refusal(capsys, *args)


def test_arms_with_other_test_data_get_no_verdict(tmp_path, capsys):
    arms = {"max": None, "avg": None, "other": {"data": "tests.probes.PlainDigits"}}
    study(tmp_path / "out", write_yaml(tmp_path / "s.yaml", {"arms": arms, "seeds": 2}))
    assert "other was tested on other data than max" in capsys.readouterr().out
    summary = load_study(tmp_path / "out").summary.set_index("arm")
    assert summary["diff"].notna().to_dict() == {"max": False, "avg": True, "other": False}
