"""Batches of few-shot episodes."""

import math
from collections.abc import Iterator
from dataclasses import astuple
from typing import Any, Literal

import torch
from torch import Tensor

from rankpool.checks import check_at_least
from rankpool.data.base import ImageData, Loader
from rankpool.data.episodes import Draw, Episodes, EpisodeSampler, EpisodeShape
from rankpool.data.images import ImageSet, send
from rankpool.data.learn2learn import TasksetSampler
from rankpool.data.splits import Split
from rankpool.seeding import derive_seed

# Bounds on one evaluation batch: its pixel values, its embeddings, and its attention weights.
EVALUATION_VALUES = 2**25
EVALUATION_MEMBERS = 2**18
EVALUATION_PAIRS = 2**23


class EpisodeData(ImageData):
    """Base class of everything that serves episodes.

    Args:
        n_way: Classes in an episode.
        n_shot: Support images of each class.
        n_query: Queries in a whole episode, spread evenly over its classes.
        train_batches: Steps in an epoch.
        val_episodes: Fixed episodes that validate.
        test_episodes: Fixed episodes that test.
        episode_seed: Decides those episodes. By default `split_seed`.
        batch_size: Episodes in one step on one device.
    """

    split_advice = " For other episodes of the same classes, set --data.episode_seed."

    def __init__(
        self,
        n_way: int = 20,
        n_shot: int = 1,
        n_query: int = 1,
        train_batches: int = 1000,
        val_episodes: int = 8000,
        test_episodes: int = 8000,
        batch_size: int = 32,
        episode_seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, **kwargs)
        check_at_least(1, train_batches=train_batches)
        check_at_least(2, val_episodes=val_episodes, test_episodes=test_episodes)
        check_at_least(0, episode_seed=episode_seed)
        self.episode_seed = self.split_seed if episode_seed is None else episode_seed
        self.shape = EpisodeShape(n_way, n_shot, n_query)
        self.train_batches = train_batches
        self.episodes = {"val": val_episodes, "test": test_episodes}

    def label_names(self) -> tuple[str, ...]:
        return tuple(str(place) for place in range(self.shape.n_way))

    def episode_content(self, split: Split, *more: str) -> Iterator[bytes]:
        """What decides a split's fixed episodes, besides its images."""
        if split != "train":
            yield repr(
                (*astuple(self.shape), self.episodes[split], self.episode_seed, *more)
            ).encode()


class FewShotData(EpisodeData):
    """Base class of the few-shot data sets, whose `load` gives splits with disjoint classes.

    Args:
        sampler: What draws the episodes: tensor indexing, or a learn2learn `Taskset`.
    """

    def __init__(self, sampler: Literal["index", "learn2learn"] = "index", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sampler_class: Any = {"index": EpisodeSampler, "learn2learn": TasksetSampler}[sampler]
        self.sampler = sampler
        self.samplers: dict[Split, EpisodeSampler | TasksetSampler] = {}

    def setup(self, stage: str = "fit") -> None:
        super().setup(stage)
        for split in () if self.trained else ("train", "val", "test"):
            self._sampler(split)  # refuses, before training, a split that cannot fill an episode

    def content(self, split: Split) -> Iterator[bytes]:
        yield from super().content(split)
        yield from self.episode_content(split, self.sampler)

    def _sampler(self, split: Split) -> EpisodeSampler | TasksetSampler:
        if split not in self.samplers:
            self.samplers[split] = self.sampler_class(self._checked_labels(split), self.shape)
        return self.samplers[split]

    def _checked_labels(self, split: Split) -> Tensor:
        """A split's labels. With quarter turns, three turned copies follow as new classes."""
        labels, names = getattr(self.splits, split).labels, self.splits.classes
        turns = range(4 if split == "train" and self.quarter_turns else 1)
        sizes = {
            names[label] + (f" turned {turn} times" if turn else ""): size
            for turn in turns
            for label, size in enumerate(labels.bincount().tolist())
            if size
        }
        self.shape.check(split, sizes)
        return torch.cat([labels + turn * len(names) for turn in turns])

    def loader(self, split: Split) -> Loader:
        if split == "train":
            return Loader(self.train_batches, self._training_batches)
        sampler, count = self._sampler(split), self.episodes[split]
        share = self.evaluation_share(split, count)
        members, labels = sampler.draw(count, derive_seed(self.episode_seed, split))
        size = self._evaluation_size(getattr(self.splits, split))
        return Loader(
            math.ceil(len(share) / size),
            lambda: self._evaluation_batches(split, Draw(members[share], labels[share]), size),
        )

    def _training_batches(self) -> Iterator[Episodes]:
        seed = derive_seed(self.seed, "episodes", self.epoch, self.rank)
        members, labels = self._sampler("train").draw(self.train_batches * self.batch_size, seed)
        members, count = members.flatten(), len(self.splits.train)
        turns = members // count if self.quarter_turns else None
        size = self.batch_size * self.shape.size
        images = self.prepared_images("train", members % count, size, turns)
        return map(self.shape.batch, images, send(labels, self.device).split(self.batch_size))

    def _evaluation_size(self, images: ImageSet) -> int:
        """Episodes per batch: many, because an image that they share is embedded only once."""
        shape = self.shape
        room = EVALUATION_VALUES // self.values_of(images)
        members = EVALUATION_MEMBERS if len(images) <= room else room
        return max(1, min(members // shape.size, EVALUATION_PAIRS // (shape.size * shape.n_query)))

    def _evaluation_batches(self, split: Split, draw: Draw, size: int) -> Iterator[Episodes]:
        for members, labels in zip(draw.members.split(size), draw.labels.split(size), strict=True):
            distinct, places = members.unique(return_inverse=True)
            (images,) = self.prepared_images(split, distinct, len(distinct))
            yield self.shape.batch(images, send(labels, self.device), send(places, self.device))
