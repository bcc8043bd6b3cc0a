import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch import Trainer
from scipy.stats import chisquare
from torch.utils.data import TensorDataset

from rankpool.data import Omniglot, TasksetData
from rankpool.data.episodes import EpisodeSampler, EpisodeShape
from rankpool.data.learn2learn import TasksetSampler, import_learn2learn
from rankpool.errors import InputError
from rankpool.runs.process import run_conditions
from rankpool.tasks import MatchingNetwork

SAMPLERS = [EpisodeSampler, TasksetSampler]
LABELS = torch.tensor([9] * 7 + [2, 5] * 8 + [0, 7, 4] * 9)  # uneven, unsorted, with gaps


def omniglot(root, **options):
    sizes = {"split_sizes": (8, 5, 5), "train_batches": 20, "val_episodes": 9, "test_episodes": 9}
    data = Omniglot(root=root, **{"n_way": 4, "batch_size": 2} | sizes | options)
    data.setup()
    return data


@pytest.mark.parametrize("sampler", SAMPLERS)
@settings(max_examples=25)
@given(n_way=st.integers(2, 6), n_shot=st.integers(1, 3), n_query=st.integers(1, 8))
def test_episodes_are_well_formed(sampler, n_way, n_shot, n_query):
    members, labels = sampler(LABELS, EpisodeShape(n_way, n_shot, n_query)).draw(10, seed=0)
    for episode, asked in zip(members, labels, strict=True):
        assert len(episode.unique()) == n_way * n_shot + n_query  # no query is in its support
        support = LABELS[episode[:-n_query]].view(n_way, n_shot)
        assert (support == support[:, :1]).all()
        assert len(support.unique()) == n_way
        assert torch.equal(LABELS[episode[-n_query:]], support[asked, 0])
        counts = asked.bincount(minlength=n_way)
        assert counts.max() - counts.min() <= 1


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_classes_labels_and_images_are_drawn_evenly(sampler):
    state = random.getstate()
    members, labels = sampler(LABELS, EpisodeShape(3, 1, 1)).draw(3000, seed=0)
    assert random.getstate() == state
    query = members[:, -1]
    for drawn in (labels, LABELS[members[:, 0]], LABELS[members[:, 2]], query[LABELS[query] == 9]):
        assert chisquare(drawn.unique(return_counts=True)[1].numpy()).pvalue > 1e-3
    assert len(query.unique()) == len(LABELS)


@pytest.mark.parametrize("sampler", ["index", "learn2learn"])
def test_evaluation_episodes_ignore_the_training_seed(sampler, data_root):
    batches = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        data = omniglot(data_root, sampler=sampler)
        batches.append({split: next(iter(data.loader(split))) for split in ("train", "test")})
    torch.testing.assert_close(batches[0]["test"], batches[1]["test"])
    assert not torch.equal(batches[0]["train"].images, batches[1]["train"].images)


def test_a_turned_class_is_one_training_class_turned_one_way(data_root):
    data = omniglot(data_root, quarter_turns=True, train_batches=40)  # 8 characters, 32 classes
    train = data.splits.train
    plain = data.spec.normalize(train.pixels)
    origins = {
        image.rot90(turns, (1, 2)).numpy().tobytes(): (int(label), turns)
        for image, label in zip(plain, train.labels, strict=True)
        for turns in range(4)
    }
    seen = set()
    for batch in data.loader("train"):
        classes = [origins[image.numpy().tobytes()] for image in batch.images]
        for support, query, label in zip(batch.support, batch.query, batch.labels, strict=True):
            assert classes[query] == classes[support[label]]
            assert len({classes[place] for place in support}) == 4
        seen.update(classes)
    assert len(seen) == 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_way": 6}, "6-way episodes need 6 classes, but the val split has 5"),
        ({"n_shot": 4}, "n_shot=4 and n_query=1 need 5 images .* has 4"),
        ({"n_shot": 2, "n_query": 9}, "need 5 images"),
        ({"n_way": 1}, "n_way must be at least 2, not 1"),
    ],
)
def test_impossible_episode_is_refused(options, message, data_root):
    with pytest.raises(InputError, match=message):
        omniglot(data_root, **options)


def own_tasksets(n_way, per_class):
    l2l = import_learn2learn().data
    torch.manual_seed(0)
    labels = torch.arange(60) % 10
    images = torch.randn(10, 1, 16, 16)[labels] + 0.1 * torch.randn(60, 1, 16, 16)
    dataset = l2l.MetaDataset(TensorDataset(images, labels))
    steps = [
        l2l.transforms.FusedNWaysKShots(dataset, n=n_way, k=per_class),
        l2l.transforms.LoadData(dataset),
        l2l.transforms.RemapLabels(dataset),
    ]
    return [l2l.Taskset(dataset, steps, num_tasks=5) for _ in range(3)]


def test_users_tasksets_train_a_matching_network():
    sizes = {"train_batches": 15, "val_episodes": 6, "test_episodes": 10, "batch_size": 4}
    data = TasksetData(own_tasksets(5, 3), n_way=5, n_shot=2, n_query=5, **sizes)
    model = MatchingNetwork(network_options={"width": 16, "blocks": 2})
    with run_conditions():
        trainer = Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
        trainer.fit(model, datamodule=data)
        trainer.test(model, datamodule=data, verbose=False)
    assert (model.results["count"], model.results["episodes"]) == (50, 10)
    assert model.results["accuracy"] > 0.9
    first, again = (next(iter(data.loader("test"))) for _ in range(2))
    np.testing.assert_array_equal(first.images, again.images)


def test_a_tasksets_fingerprint_covers_its_images_and_episodes():
    tasksets = own_tasksets(5, 3)

    def fingerprint(tasksets, **options):
        return TasksetData(tasksets, n_way=5, **options).fingerprint("test")

    assert fingerprint(tasksets) == fingerprint(tasksets, batch_size=3)
    assert fingerprint(tasksets) != fingerprint(tasksets, episode_seed=1)
    assert fingerprint(tasksets) != fingerprint(own_tasksets(5, 4))


def test_tasks_too_small_for_the_episode_are_refused():
    with pytest.raises(InputError, match=r"need 3 images .* has 2"):
        TasksetData(own_tasksets(5, 2), n_way=5, n_shot=2).setup()
