import sys

import pytest

from rankpool.config.files import shipped_names
from rankpool.config.saved import config_text
from rankpool.config.schema import find_class, resolve_value
from rankpool.errors import InputError
from rankpool.tasks import Classifier, Task
from tests.helpers import resolved

TYPED = """\
name: 2026-01-31
model.pool: avg
model:
  network_options: {dropout: 1e-1}
data: {class_path: Omniglot, n_way: 010, root: ~/café}
optimizer:
  lr: 1E-3
trainer:
  callbacks: [{class_path: EarlyStopping, monitor: val/loss}]
wandb:
#  project: mine
"""


@pytest.fixture
def settings(tmp_path):
    def parse(*texts, flags=(), encoding="utf-8"):
        paths = [tmp_path / f"config{index}.yaml" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode(encoding))
        return resolved(*(f"--config={path}" for path in paths), *flags).flat

    return parse


@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_as_people_type_it(settings, encoding, line_end, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    found = settings(TYPED.replace("\n", line_end), encoding=encoding)
    expected = {
        "name": "2026-01-31",
        "model.pool": "avg",
        "model.network_options.dropout": 0.1,
        "data.n_way": 10,
        "data.root": str(tmp_path / "café"),
        "optimizer.lr": 0.001,
    }
    assert {key: found[key] for key in expected} == expected
    assert found["trainer.callbacks"][0]["init_args"]["monitor"] == "val/loss"


def test_an_empty_file_gives_the_defaults(settings):
    assert settings("")["data.class_path"] == "rankpool.data.Digits"


def test_a_class_has_its_own_defaults_and_keeps_what_was_set(settings):
    text = "{model: MatchingNetwork, data: {class_path: FewShotFolder}, optimizer: {lr: 0.5}}"
    found = settings(text, flags=["--optimizer=AdamW"])
    keys = ("model.network", "data.batch_size", "optimizer.weight_decay", "optimizer.lr")
    assert [found[key] for key in keys] == ["conv4", 32, 0.01, 0.5]


def test_a_section_may_be_a_file_beside_the_config(settings, tmp_path):
    (tmp_path / "model.yaml").write_text("pool: median")
    assert settings("model: model.yaml")["model.pool"] == "median"


def test_later_files_and_flags_add_to_the_options(settings):
    first = "model: {class_path: MatchingNetwork, network_options: {width: 8, blocks: 2}}"
    second = "model: {network_options: {blocks: 3}, pool_options: {init: max}}"
    found = settings(first, second, flags=["--model.pool_options.frozen=true"])
    assert found["model.class_path"] == "rankpool.tasks.MatchingNetwork"
    assert {key.partition("_options.")[2]: found[key] for key in found if "_options." in key} == {
        "width": 8,
        "blocks": 3,
        "init": "max",
        "frozen": True,
    }
    assert settings(first, "model: {network_options: null}")["model.network_options"] is None


def test_another_network_drops_only_the_options_of_a_registered_one(settings):
    flags = ["--model.network", "timm/resnet50"]
    found = settings("model: {network: resnet18, network_options: {width: 8}}", flags=flags)
    assert (found["model.network"], found["model.network_options"]) == ("timm/resnet50", None)
    text = "model: {network: timm/resnet18, network_options: {pretrained: true}}"
    assert settings(text, flags=flags)["model.network_options.pretrained"] is True


def test_code_is_found_beside_the_config_that_names_it(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    names = ["beside_a", "beside_b", "beside_net"]
    for name in names:
        (tmp_path / f"{name}.py").touch()
    found = settings("plugins: beside_a.py", "{plugins: [beside_b], model.network: beside_net.Net}")
    assert found["plugins"] == [str(tmp_path / f"{name}.py") for name in names]
    assert all(sys.modules.pop(name) for name in names)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("--model.pol=avg", "Unknown setting model.pol. Did you mean model.pool?"),
        ("modle: {pool: avg}", "Unknown setting modle. Did you mean model?"),
        ("trainer: {max_epoch: 3}", "trainer.max_epoch. Did you mean trainer.max_epochs?"),
        ("optimizer: {lrr: 3}", "Unknown setting optimizer.lrr. Did you mean optimizer.lr?"),
        ("--lr=1", "optimizer.lr"),
        ("--seed=1", "Did you mean seed_everything?"),
        ("--data.n_way=3", "data.n_way is not a setting of Digits, but of:"),
        ("--data=CIFAR1", "data has no class 'CIFAR1'. Did you mean CIFAR10?"),
        ("data: ImageFolder.", "Did you mean ImageFolder?"),
        ("data: {class_path: }", "class_path is empty"),
        ("data: [1]", "data must be the name of a class"),
        ("--lr_scheduler.gamma=1", "lr_scheduler.gamma needs a scheduler first"),
        ("--lr_scheduler=StepLR", "lr_scheduler.step_size must be set"),
        ("data: {batch_size: big}", "data.batch_size must be a whole number, not 'big'."),
        ("optimizer:\n  lr: 0,001", "optimizer.lr must be a number, not '0,001'."),
        ("--model.scheduler_interval=steps", "one of epoch, step, not 'steps'. Did you mean step?"),
        ("trainer: 3", "trainer must hold settings"),
        ("- a list", "must hold settings"),
        ("trainer:\n\tmax_epochs: 3", "line 2: YAML is indented with spaces"),
        ("name: a\nname: b", "line 2: name is given twice"),
        ("name: !!python/name:os.getcwd", "line 1: could not determine a constructor"),
    ],
)
def test_a_mistake_gives_one_line_that_names_it(settings, mistake, message, tmp_path):
    with pytest.raises(InputError) as refusal:
        settings(flags=[mistake]) if mistake.startswith("--") else settings(mistake)
    text = str(refusal.value).replace(str(tmp_path), "")
    assert message in text
    assert len(text) < 140
    assert "\n" not in text


def test_another_encoding_is_refused(settings):
    with pytest.raises(InputError, match="UTF-8"):
        settings("name: café", encoding="cp1252")


@pytest.mark.parametrize(
    ("pool", "kept"),
    [("awp", {"init", "sharing"}), ("lp", {"sharing"}), ("max", set()), ("original", set())],
)
def test_another_pooling_keeps_only_the_files_options_that_it_takes(settings, pool, kept):
    text = "model: {pool_options: {init: avg, sharing: channel, mistyped: 1}}"
    for found in (
        settings(text, flags=[f"--model.pool={pool}"]),
        settings(text, f"model: {{pool: {pool}}}"),
    ):
        options = {key.rpartition(".")[2] for key in found if "model.pool_options." in key}
        assert (found["model.pool"], options) == (pool, kept | {"mistyped"})


def test_a_config_extends_files_beside_it_and_shipped_ones(settings, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/base.yaml").write_text("{extends: [omniglot, wide.yaml], data.n_way: 7}")
    (tmp_path / "sub/wide.yaml").write_text("{model.network_options.width: 9, data.n_way: 3}")
    found = settings("{extends: sub/base.yaml, optimizer.lr: 0.5}")
    keys = ("name", "data.n_way", "model.network_options.width", "lr_scheduler.step_size")
    assert [found[key] for key in (*keys, "optimizer.lr")] == ["config0", 7, 9, 5, 0.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: config0.yaml", "extends itself"),
        ("extends: nothing", "neither a file nor a shipped"),
        ("name: &a [*a]", "levels deep"),
        ("name: " + "[" * 2000 + "]" * 2000, "levels deep"),
        ("".join(f"a{i}: &a{i} [{f'*a{i - 1},' * 9 if i else 1}]\n" for i in range(9)), "100,000"),
    ],
    ids=["circle", "absent", "alias in itself", "nesting", "aliases"],
)
def test_a_file_without_an_end_is_refused(settings, text, message):
    with pytest.raises(InputError, match=message):
        settings(text)


@pytest.mark.parametrize(
    "flag", ["--data.dropout=1", "--optimizer.nesterov=1", "--trainer.gpus=1", "--x=1"]
)
def test_no_name_is_offered_when_none_is_near(settings, flag):
    with pytest.raises(InputError, match="Unknown setting") as refusal:
        settings(flags=[flag])
    assert "Did you mean" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--trainer.limit_train_batches=1", 1),
        ("--trainer.limit_train_batches=1.0", 1.0),
        ("--trainer.max_time=00:00:10:00", "00:00:10:00"),
        ("--trainer.devices=2", 2),
        ("--trainer.logger=False", False),
        ("--trainer.strategy=ddp", "ddp"),
        ("--name=1.10", "1.10"),
        ("--wandb.name=no", "no"),
        ("--model.pool_lr=None", None),
        ("--model.pool_options.p=1e-3", 0.001),
    ],
)
def test_the_text_of_a_flag_takes_the_type_of_its_setting(settings, flag, value):
    found = settings(flags=["--trainer.limit_train_batches=0.5", flag])[flag[2:].split("=")[0]]
    assert (found, type(found)) == (value, type(value))


def test_a_class_is_taken_where_text_would_be_too(settings):
    found = settings(flags=["--trainer.strategy=tests.probes.SharedCard"])
    assert found["trainer.strategy.class_path"] == "tests.probes.SharedCard"


def test_a_rate_that_is_asked_for_is_not_ignored():
    with pytest.raises(InputError, match=r"finetune\.lr needs a finetune\.start_epoch"):
        resolved("--config=fashion_mnist", "--finetune.lr=0.1")
    assert resolved("--finetune.start_epoch=null").finetune["lr"] == 1e-3  # the file's, in reserve


@pytest.mark.parametrize("name", shipped_names())
def test_a_saved_config_resolves_to_itself(name, tmp_path):
    config = resolved(f"--config={name}", "--trainer.callbacks+=Timer")
    (tmp_path / "saved.yaml").write_text(config_text(config.as_saved()))
    assert resolved(f"--config={tmp_path / 'saved.yaml'}") == config


@pytest.mark.parametrize("hint", [int | float, float | int])
@pytest.mark.parametrize(("text", "kind"), [("1", int), ("1.0", float)])
def test_a_number_keeps_its_type_whatever_the_order_of_a_union(hint, text, kind):
    assert type(resolve_value("limit", text, hint)) is kind


def test_a_class_that_is_defined_again_replaces_the_first():
    both = [type("DefinedTwice", (Classifier,), {"__module__": "__main__"}) for _ in range(2)]
    assert find_class("model", "DefinedTwice", Task) is both[1]
