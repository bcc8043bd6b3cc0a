"""Replay against the ordinary path: with real graphs on a GPU, and with a stand-in anywhere."""

import random
import warnings

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from rankpool.cli import main
from rankpool.data import Digits
from rankpool.tasks import Classifier
from rankpool.tasks.replay import graph
from tests.helpers import QUICK, assert_same_run, assert_same_weights, fit
from tests.miniatures import OMNIGLOT_FLAGS
from tests.probes import CODE, STOP, Crash
from tests.tasks.graph_stand_in import imitate_graphs

# Each epoch has five whole batches and a short one.
DIGITS = [*QUICK, "--trainer.limit_train_batches=null", "--data.batch_size=250"]
DROPOUT = ["--model.network_options.hidden=[16]", "--model.network_options.dropout=0.5"]
SETTINGS = {
    "schedule, dropout and clipping": [
        *(*DROPOUT, "--lr_scheduler=WarmupCosine", "--trainer.gradient_clip_val=0.1"),
    ],
    "SGD, shared logits and a moving average": [
        *("--optimizer=SGD", "--optimizer.momentum=0.9", "--model.ema=0.9"),
        *("--model.pool_options.sharing=network", "--trainer.val_check_interval=0.5"),
    ],
    "a projection and a penalty": [
        *("--model.pool=owa", "--model.pool_options.penalty_weights=[0.1,0.1,0.1]"),
        *("--model.class_weights=balanced", "--model.label_smoothing=0.1"),
    ],
    "few-shot": [],
}
# Replayed steps: 2 of the epoch that captures, and 4 of the others.
REPLAYS = dict.fromkeys(SETTINGS, 12) | {"a projection and a penalty": 14, "few-shot": 6}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def accelerator(request, monkeypatch):
    if request.param == "cpu":
        imitate_graphs(monkeypatch)
    before = torch.are_deterministic_algorithms_enabled()
    yield request.param
    torch.use_deterministic_algorithms(before)


@pytest.fixture
def replays(monkeypatch):
    """Counts the replayed steps that were kept."""
    calls = []
    for name, change in {"replay": 1, "rehearse": -1}.items():

        def counted(self, tensors, real=getattr(graph.StepGraph, name), change=change):  # noqa: B008
            calls.append(change)
            return real(self, tensors)

        monkeypatch.setattr(graph.StepGraph, name, counted)
    return calls


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", SETTINGS)
def test_replay_gives_the_ordinary_run(name, precision, accelerator, replays, data_root, tmp_path):
    few_shot = ["--config=omniglot", f"--data.root={data_root}", *OMNIGLOT_FLAGS]
    few_shot += ["--trainer.max_epochs=2", "--data.train_batches=5"]
    flags = [*DIGITS, *SETTINGS[name]] if SETTINGS[name] else few_shot
    flags += [f"--trainer.accelerator={accelerator}", "--trainer.deterministic=true"]
    for wanted in ("true", "false"):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*AccumulateGrad")
            fit(
                tmp_path / wanted,
                *flags,
                f"--trainer.precision={precision}",
                f"--model.cuda_graph={wanted}",
            )
    assert sum(replays) == REPLAYS[name]
    assert_same_run(tmp_path / "true", tmp_path / "false")


def test_replayed_run_resumes_exactly(accelerator, replays, tmp_path, monkeypatch):
    flags = [*DIGITS, *DROPOUT, "--lr_scheduler=WarmupCosine", STOP]
    flags += [f"--trainer.accelerator={accelerator}", "--trainer.deterministic=true"]
    fit(tmp_path / "unbroken", *flags)
    assert sum(replays) == 12
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "3 crash")
        with pytest.raises(Crash):
            fit(tmp_path / "run", *flags)
    main(["fit", *CODE, f"--resume={tmp_path / 'run'}"])
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_backward_pass_under_autocast_is_caught(data_root, tmp_path, monkeypatch, capsys):
    """It rounds the gradients of the few-shot head, which a classifier does not have."""

    def leaving_autocast_on(self, step):
        self.optimizer.zero_grad()
        results = step(*self.inputs)
        results["loss"].backward()
        self.optimizer.step()
        self.results = {name: value.detach() for name, value in results.items()}

    imitate_graphs(monkeypatch)
    monkeypatch.setattr(graph.StepGraph, "_whole", leaving_autocast_on)
    flags = ["--config=omniglot", f"--data.root={data_root}", *OMNIGLOT_FLAGS]
    flags += ["--trainer.max_epochs=1", "--data.train_batches=5", "--trainer.precision=bf16-mixed"]
    fit(tmp_path, *flags)
    assert "an ordinary one differ in the gradients" in capsys.readouterr().out


class Focal(Classifier):
    gamma = 2.0

    def loss(self, log_probs, labels):
        losses = -log_probs.gather(1, labels[:, None])
        return ((1 - (-losses).exp()) ** self.gamma * losses).mean()


def changed(**methods):
    return type("Changed", (Focal,), methods)


def scaled(factor):
    return changed(loss=lambda self, *both: factor(self) * Focal.loss(self, *both))


def counting(self):
    self.calls = getattr(self, "calls", 0) + 1
    return 1 / self.calls


def halving(self, *arguments):
    Focal.optimizer_step(self, *arguments)
    self.network[-1].bias.data.mul_(0.5)


def add_hook(trainer, task):
    trainer.optimizers[0].register_step_post_hook(lambda *_: task.network[-1].bias.data.zero_())


class Mine(nn.ReLU):
    pass


def hidden_schedule():
    factor = [1.0]
    start = LambdaCallback(on_train_epoch_start=lambda *_: factor.append(2 * factor[-1]))
    return {"task": scaled(lambda self: factor[-1]), "callbacks": start}


def on_epochs(change):
    return {"callbacks": LambdaCallback(on_train_epoch_start=lambda trainer, task: change(task))}


ONE_CYCLE = {"class_path": "torch.optim.lr_scheduler.OneCycleLR", "init_args": {"max_lr": 0.1}}
# What an owner changes, and the line that it brings; None where replay goes on.
CHANGES = {
    "a loss": (lambda: {}, None),
    "a setting, each epoch": (lambda: on_epochs(lambda t: setattr(t, "gamma", t.gamma + 1)), None),
    "a freeze": (
        lambda: on_epochs(lambda t: t.network[0].requires_grad_(t.current_epoch == 1)),
        None,
    ),
    "a hidden setting, each epoch": (hidden_schedule, None),
    "progress": (lambda: {"task": scaled(lambda self: 1 + self.global_step / 999)}, "progress"),
    "logging": (lambda: {"task": scaled(lambda self: self.log("x", 1.0) or 1)}, "the step logs"),
    "a counter": (lambda: {"task": scaled(counting)}, "calls changes from step to step"),
    "host draws": (lambda: {"task": scaled(lambda self: random.random())}, "draws random"),
    "a wait": (
        lambda: {"task": scaled(lambda self: self.network[0].weight.abs().max().item())},
        "capture failed: called a synchronizing CUDA operation.",
    ),
    "a step": (
        lambda: {"task": changed(training_step=lambda *a: 2 * Focal.training_step(*a))},
        "Changed has its own training_step",
    ),
    "a projection": (lambda: {"task": changed(optimizer_step=halving)}, "its own optimizer_step"),
    "a callback": (
        lambda: {
            "callbacks": LambdaCallback(on_after_backward=lambda _, t: t.network[0].zero_grad())
        },
        "LambdaCallback has the hook on_after_backward",
    ),
    "an optimizer hook": (
        lambda: {"callbacks": LambdaCallback(on_train_start=add_hook)},
        "the optimizer has hooks",
    ),
    "a gradient hook": (
        lambda: on_epochs(lambda t: t.network[0].bias.register_hook(torch.neg)),
        "network.0.bias has hooks",
    ),
    "a module": (lambda: on_epochs(lambda t: t.network.append(Mine())), "Mine is not marked"),
    "accumulation": (lambda: {"accumulate_grad_batches": 2}, "gradients are accumulated"),
    "momentum": (lambda: {"options": {"lr_scheduler": ONE_CYCLE}}, "betas changes from step"),
    "an optimizer": (
        lambda: {"options": {"optimizer": {"class_path": "torch.optim.RMSprop"}}},
        "RMSprop is not one of",
    ),
}


@pytest.fixture(scope="module")
def digits():
    return Digits(batch_size=16, training_seed=0)


def train(digits, wanted, task=Focal, options=None, **settings):
    torch.manual_seed(0)
    random.seed(0)
    layers = [nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(18, 10)]
    model = task(nn.Sequential(*layers), pool="awp", cuda_graph=wanted, **options or {})
    settings |= {"max_epochs": 3, "limit_train_batches": 6, "limit_val_batches": 0}
    Trainer(accelerator="cpu", barebones=True, **settings).fit(model, digits)
    return model


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_replayed_or_named_and_never_skipped(name, digits, monkeypatch, capsys):
    imitate_graphs(monkeypatch)
    make, line = CHANGES[name]
    ordinary, replayed = (train(digits, wanted, **make()) for wanted in (False, True))
    assert_same_weights(replayed.state_dict(), ordinary.state_dict())
    said = capsys.readouterr().out.splitlines()
    assert [line in text for text in said] == [True] if line else not said
    assert (replayed.replay.steps > 0) == (line is None)


def test_an_edit_that_nothing_else_sees_shows_in_the_comparison(digits, monkeypatch, capsys):
    def edited(self, *arguments):
        return real(self, *arguments) + self.network[0].weight.square().sum()

    imitate_graphs(monkeypatch)
    real, edited.__module__ = Classifier.training_step, Classifier.__module__
    monkeypatch.setattr(Classifier, "training_step", edited)
    ordinary, replayed = (train(digits, wanted) for wanted in (False, True))
    assert_same_weights(replayed.state_dict(), ordinary.state_dict())
    assert capsys.readouterr().out.count("an ordinary one differ in the loss") == 1
