"""Schedules, averaging, class weights, the backbone's rate, and the choice of a checkpoint."""

import math

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from rankpool.cli import main
from rankpool.data import DataSpec
from rankpool.errors import InputError
from rankpool.tasks import Classifier, PrototypicalNetwork, WarmupCosine
from rankpool.tasks.checkpoints import read_checkpoint
from rankpool.tasks.prototypical import PrototypeHead
from rankpool.tasks.scores import class_scores
from tests.helpers import QUICK, assert_same_run, fit, read_rows, refusal, weights
from tests.miniatures import OMNIGLOT_FLAGS
from tests.probes import CODE, STOP, Crash

ONE_PHASE = [*QUICK, "--finetune.start_epoch=null"]
RESNET = ["--model.network=resnet18", "--model.network_options.width=4", *ONE_PHASE[1:]]


def small_network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2, 3)]
    return nn.Sequential(*layers)


def fit_plainly(task, labels, **options):
    loader = DataLoader(TensorDataset(torch.randn(len(labels), 1, 2, 2), torch.tensor(labels)), 4)
    trainer = Trainer(accelerator="cpu", barebones=True, **{"max_epochs": 1} | options)
    trainer.fit(task, loader)
    return trainer


def test_warmup_cosine_takes_its_length_from_the_trainer():
    class Watched(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            rates.append([group["lr"] for group in self.trainer.optimizers[0].param_groups])

    rates = []
    scheduler = {"class_path": "rankpool.tasks.WarmupCosine", "init_args": {"warmup": 0.25}}
    task = Watched(small_network(), pool="awp", pool_lr=0.01, lr_scheduler=scheduler)
    fit_plainly(task, [0, 1] * 8, max_epochs=2)
    shares = [0.5, 1] + [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]
    torch.testing.assert_close(rates, [[1e-3 * share, 1e-2 * share] for share in shares])
    trainer = fit_plainly(Classifier(small_network(), lr_scheduler=WarmupCosine), [0, 1] * 8)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0


def test_a_recipe_resumes_exactly_and_keeps_its_length(tmp_path, monkeypatch, capsys):
    recipe = ["--lr_scheduler=WarmupCosine", "--model.ema=0.9", "--model.label_smoothing=0.1"]
    flags = [*QUICK, *recipe, "--model.class_weights=balanced", "--model.backbone_lr=1e-4", STOP]
    result = fit(tmp_path / "unbroken", *flags)
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "2 crash")
        with pytest.raises(Crash):
            fit(tmp_path / "run", *flags)
    resume = ["fit", *CODE, f"--resume={tmp_path / 'run'}"]
    assert "scheduled for 4 epochs" in refusal(capsys, *resume, "--trainer.max_epochs=9")
    main(resume)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    # The average is what was validated and tested.
    row = read_rows(tmp_path / "run/metrics.csv")[result["best_epoch"]]
    assert result["val"]["loss"] == pytest.approx(float(row["val/loss"]))
    saved = read_checkpoint(tmp_path / "run")
    name = "network.conv1.weight"
    assert not torch.equal(saved["state_dict"][name], saved["current_model_state"][name])


def test_the_average_forgets_its_start():
    class Watched(Classifier):
        def on_train_batch_end(self, *_):
            steps.append(self.network[0].bias.detach().clone())

    steps = []
    fit_plainly(task := Watched(small_network(), ema=0.999), [0, 1] * 6)
    expected = steps[0].lerp(steps[1], 9 / 11).lerp(steps[2], 9 / 12)
    torch.testing.assert_close(task.network[0].bias, expected, rtol=0, atol=1e-7)


def test_the_loss_takes_weights_smoothing_and_mixed_labels():
    task = Classifier(small_network(), class_weights="balanced", label_smoothing=0.2)
    fit_plainly(task, [0] * 6 + [1, 2])
    torch.testing.assert_close(task.class_weights, torch.tensor([4 / 9, 8 / 3, 8 / 3]))
    log_probs, shares = torch.randn(5, 3).log_softmax(1), torch.rand(5, 3).softmax(1)
    for labels, own in ((shares, shares), (shares.argmax(1), torch.eye(3)[shares.argmax(1)])):
        losses, weights = -((0.8 * own + 0.2 / 3) * log_probs).sum(1), own @ task.class_weights
        found = task.loss(log_probs, task.unpack((None, labels))[1])
        torch.testing.assert_close(found, losses @ weights / weights.sum())


def test_smoothing_does_not_turn_a_common_class_into_a_rare_one():
    task = Classifier(small_network(), class_weights=[0.5, 50], label_smoothing=0.1)
    right, wrong = torch.tensor([[0.95, 0.05]]).log(), torch.tensor([[0.2, 0.8]]).log()
    assert task.loss(right, torch.tensor([0])) < task.loss(wrong, torch.tensor([0]))


def test_bad_class_weights_are_refused(tmp_path, capsys):
    command = ["fit", f"--run_dir={tmp_path / 'run'}"]
    assert "2 weights for 10 classes" in refusal(capsys, *command, "--model.class_weights=[1,2]")
    assert "above 0" in refusal(capsys, *command, "--model.class_weights=[1,0]")
    assert not (tmp_path / "run").exists()


def test_balanced_accuracy_and_classes_never_predicted():
    labels, predicted = torch.tensor([0, 0, 0, 0, 1, 3, 3]), torch.tensor([0, 0, 0, 3, 0, 3, 0])
    assert class_scores(predicted, labels, "abcd", tables=False) == {
        "balanced_accuracy": pytest.approx(balanced_accuracy_score(labels, predicted)),
        "never_predicted": ["b"],
    }


@pytest.mark.parametrize(
    ("score", "column", "best"),
    [("accuracy", "acc", 0), ("balanced_accuracy", "balanced_acc", 1), ("loss", "loss", 2)],
)
def test_the_chosen_score_picks_the_checkpoint(score, column, best, tmp_path, monkeypatch, capsys):
    def summarize(self, samples):
        epoch = self.current_epoch
        scripted = {"accuracy": epoch == 0, "balanced_accuracy": epoch == 1, "loss": epoch != 2}
        return real(self, samples) | {name: float(value) for name, value in scripted.items()}

    real = Classifier.summarize
    monkeypatch.setattr(Classifier, "summarize", summarize)
    assert fit(tmp_path, *ONE_PHASE, f"--model.select_by={score}")["best_epoch"] == best
    assert f"val/{column}" in read_rows(tmp_path / "metrics.csv")[0]
    assert "never predicted" in capsys.readouterr().out


def test_a_frozen_backbone_keeps_its_weights_and_statistics(tmp_path):
    fit(tmp_path / "start", *RESNET, "--model.backbone_lr=0", "--trainer.max_epochs=1")
    fit(tmp_path / "end", *RESNET, "--model.backbone_lr=0", "--trainer.max_epochs=2")
    start, end = weights(tmp_path / "start"), weights(tmp_path / "end")
    moved = [name for name in start if not torch.equal(start[name], end[name])]
    assert [name for name in moved if "logits" not in name] == list(start)[-2:]
    assert any("logits" in name for name in moved)
    assert not any(start[name] for name in start if name.endswith("num_batches_tracked"))


class ByLayer(Classifier):
    def parameter_groups(self):
        first, second, *rest = self.parameters()
        return [{"params": [first], "lr": 0.2}, {"params": [second], "lr": 0.3}, {"params": rest}]


def test_a_tasks_own_groups_need_no_names(tmp_path):
    flags = [f"--model={__name__}.ByLayer", "--optimizer.lr=0.01", "--finetune.pool_lr=null"]
    fit(tmp_path, *QUICK, *flags)
    row = read_rows(tmp_path / "metrics.csv")[0]
    assert [float(row[f"lr/{place}"]) for place in range(3)] == [0.2, 0.3, 0.01]


def test_the_backbone_keeps_its_share_under_any_schedule(tmp_path):
    flags = ["--model.backbone_lr=0.01", "--lr_scheduler=OneCycleLR", "--lr_scheduler.max_lr=0.1"]
    fit(tmp_path, *QUICK, *flags, "--finetune.lr=0.002")
    rows = read_rows(tmp_path / "metrics.csv")
    assert [float(r["lr/backbone"]) / float(r["lr/network"]) for r in rows] == pytest.approx(
        [0.1] * 4
    )
    assert float(rows[-1]["lr/network"]) == 0.002


@pytest.mark.parametrize(("pretrained", "rates"), [(True, [1e-3, 1e-4, 0.1]), (False, [1e-3, 0.1])])
def test_auto_slows_only_a_pretrained_backbone(pretrained, rates):
    options = {"pretrained": pretrained}
    task = Classifier("torchvision/squeezenet1_1", options, backbone_lr="auto")
    task.build(DataSpec(32, 32, (0.0,) * 3, (1.0,) * 3, tuple("abc")), restoring=True)
    task.trainer = Trainer(barebones=True)
    groups = task.configure_optimizers()["optimizer"].param_groups
    assert [group["lr"] for group in groups] == pytest.approx(rates)
    assert (len(groups[0]["params"]) == 2) == pretrained


def test_prototypes_are_class_means():
    support, query = torch.randn(2, 5, 4), torch.randn(2, 3, 4)
    means = torch.stack([support[:, [0, 2, 3]].mean(1), support[:, [1, 4]].mean(1)], 1)
    found = PrototypeHead()(support, torch.tensor([0, 1, 0, 0, 1]), query, 2)
    torch.testing.assert_close(found, F.log_softmax(-torch.cdist(query, means).square(), -1))


def test_a_prototypical_network_runs_on_the_same_episodes(data_root, tmp_path):
    flags = ["--config=omniglot", f"--data.root={data_root}", *OMNIGLOT_FLAGS]
    result = fit(tmp_path, *flags, "--model=PrototypicalNetwork", "--trainer.max_epochs=1")
    assert result["test"]["episodes"] > 1
    with pytest.raises(InputError, match="balanced already"):
        PrototypicalNetwork(select_by="balanced_accuracy")
