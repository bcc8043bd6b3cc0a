import pytest
import torch
from lightning.pytorch import Trainer
from scipy import stats

from rankpool.data import DataSpec
from rankpool.run_folder import RunFolder
from rankpool.runs.evaluate import write_class_tables
from rankpool.tasks import Classifier, MatchingNetwork
from rankpool.tasks.scores import Samples, accuracy_and_loss, class_scores, episode_interval, shift
from tests.helpers import QUICK, fit, read_rows
from tests.miniatures import OMNIGLOT_FLAGS

SPEC = DataSpec(16, 16, (0.0,), (1.0,), ("a", "b", "c"))


def test_accuracy_is_over_samples_not_classes():
    samples = Samples()
    samples.update(losses=torch.ones(9), predicted=torch.zeros(9), labels=torch.zeros(9))
    samples.update(losses=torch.tensor([6.0]), predicted=torch.zeros(1), labels=torch.ones(1))
    assert accuracy_and_loss(samples.compute()) == {"accuracy": 0.9, "loss": 1.5, "count": 10}


def test_interval_treats_the_episode_as_the_unit():
    hits = torch.rand(200, 5, generator=torch.Generator().manual_seed(0)) < 0.7
    expected = stats.norm.ppf(0.975) * stats.sem(hits.double().mean(1).numpy())
    assert episode_interval(hits) == {"episodes": 200, "accuracy_ci95": pytest.approx(expected)}


def test_shift_moves_each_image_its_own_way():
    images = torch.zeros(4, 1, 7, 7)
    images[:, :, 3, 3] = 1
    moved = shift(images, torch.arange(4, 8), pixels=2).nonzero()[:, 2:]
    assert moved.tolist() == [[3, 5], [5, 3], [3, 1], [1, 3]]


def test_logits_have_their_own_rate_and_no_decay():
    sgd = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.5, "weight_decay": 0.1}}
    task = Classifier(optimizer=sgd, pool_lr=0.25)
    task.build(SPEC)
    task.trainer = Trainer(accelerator="cpu", barebones=True)
    network, pool = task.configure_optimizers()["optimizer"].param_groups
    assert (network["lr"], network["weight_decay"], network["fused"]) == (0.5, 0.1, True)
    assert (pool["lr"], pool["weight_decay"]) == (0.25, 0)
    assert set(pool["params"]) == {task.network.pool1.logits, task.network.pool2.logits}


def test_command_line_optimizer_keeps_the_pooling_group(tmp_path):
    flags = ["--optimizer=AdamW", "--optimizer.lr=0.01", "--model.pool_lr=0.03"]
    fit(tmp_path, *QUICK, *flags)
    last = torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)
    groups = last["optimizer_states"][0]["param_groups"]
    assert [group["weight_decay"] for group in groups] == [0.01, 0]
    first = read_rows(tmp_path / "metrics.csv")[0]
    assert (first["lr/network"], first["lr/pool"]) == ("0.01", "0.03")


@pytest.mark.parametrize("full_context", [False, True])
def test_queries_do_not_leak_into_each_other_in_evaluation(full_context):
    torch.manual_seed(0)
    task = MatchingNetwork(network_options={"width": 4, "blocks": 2}, full_context=full_context)
    task.build(SPEC)
    images, support = torch.randn(5, 1, 16, 16), torch.arange(3).view(1, 3, 1)
    together = task.eval()(images, support, torch.tensor([[3, 4]]))
    alone = task(images[:4], support, torch.tensor([[3]]))
    torch.testing.assert_close(alone, together[:, :1])


@pytest.mark.parametrize(
    "flags",
    [
        ["--data.n_shot=2", "--data.n_query=6", "--model.full_context=true"],
        ["--data.sampler=learn2learn", "--model.cosine_scale=10", "--data.n_query=6"],
    ],
    ids=["full context", "learn2learn"],
)
def test_few_shot_options_learn(flags, data_root, tmp_path):
    base = ["--config=omniglot", f"--data.root={data_root}", *OMNIGLOT_FLAGS]
    small = ["--model.network_options.width=16", "--data.train_batches=25"]
    test = fit(tmp_path, *base, *small, *flags, "--trainer.max_epochs=2")["test"]
    assert (test["count"], test["episodes"]) == (66, 11)
    assert test["accuracy"] > 0.5
    # A second softmax would hold a 4-way loss above log(1 + 3 / e) = 0.74.
    assert float(read_rows(tmp_path / "metrics.csv")[-1]["train/loss"]) < 0.7


def test_many_classes_are_scored_without_a_matrix(tmp_path):
    labels, names = torch.arange(50_000), [f"c{number}" for number in range(50_000)]
    scores = class_scores(labels.clamp(min=1), labels, names, tables=True)
    write_class_tables(scores, RunFolder(tmp_path))
    assert [scores["class_accuracy"][name] for name in names[:2]] == [0, 1]
    pairs = read_rows(tmp_path / "confusions.csv")
    assert (len(pairs), pairs[0]) == (50_000, {"true": "c0", "predicted": "c1", "count": "1"})
