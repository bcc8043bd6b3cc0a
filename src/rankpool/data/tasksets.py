"""Episodes from learn2learn tasksets that the user supplies."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankpool.data.base import Loader
from rankpool.data.episodes import Episodes
from rankpool.data.few_shot import EpisodeData
from rankpool.data.images import pixel_digest, send
from rankpool.data.learn2learn import python_random
from rankpool.data.spec import DataSpec
from rankpool.data.splits import Split
from rankpool.errors import InputError
from rankpool.seeding import derive_seed, torch_random

# A taskset shows its images only through its tasks, so these many stand for it.
FINGERPRINT_EPISODES = 32


class TasksetData(EpisodeData):
    """Serves the tasks of any three learn2learn tasksets as episodes.

    A task is a pair of images (N, C, H, W) and labels. The images reach the network as they are,
    so augmentation and normalisation belong in the tasksets' own transforms.

    Args:
        tasksets: The training, validation and test tasksets, as
            `learn2learn.vision.benchmarks.get_tasksets` returns them.
    """

    def __init__(self, tasksets: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        geometric = self.crop_padding or self.flip or self.quarter_turns
        if geometric or self.transform or self.noise or self.erase:
            raise InputError("TasksetData does not augment: use the tasksets' own transforms")
        self.tasksets = dict(zip(("train", "val", "test"), tasksets, strict=True))

    def setup(self, stage: str = "fit") -> None:
        if hasattr(self, "spec"):
            return
        for split in ("train", "val", "test"):
            images, _ = self._episode(split, seed=0)
        self.spec = DataSpec.of_prepared(images, self.label_names())

    def content(self, split: Split) -> Iterator[bytes]:
        for seed in range(FINGERPRINT_EPISODES):
            images, labels = self._episode(split, seed)
            yield repr((pixel_digest(images.numpy(force=True)), labels.tolist())).encode()
        yield from self.episode_content(split)

    def loader(self, split: Split) -> Loader:
        if split == "train":
            return Loader(self.train_batches, self._training_batches)
        share = self.evaluation_share(split, self.episodes[split]).tolist()
        seeds = [derive_seed(self.episode_seed, split, episode) for episode in share]
        return Loader(math.ceil(len(seeds) / self.batch_size), lambda: self._batches(split, seeds))

    def _training_batches(self) -> Iterator[Episodes]:
        seeds = [
            derive_seed(self.seed, "episodes", self.epoch, self.rank, episode)
            for episode in range(self.train_batches * self.batch_size)
        ]
        return self._batches("train", seeds)

    def _batches(self, split: Split, seeds: list[int]) -> Iterator[Episodes]:
        for start in range(0, len(seeds), self.batch_size):
            episodes = [self._episode(split, seed) for seed in seeds[start:][: self.batch_size]]
            images, labels = (torch.cat(parts) for parts in zip(*episodes, strict=True))
            images = send(images, self.device).contiguous(memory_format=torch.channels_last)
            yield self.shape.batch(images, send(labels, self.device))

    def _episode(self, split: Split, seed: int) -> tuple[Tensor, Tensor]:
        taskset, shape = self.tasksets[split], self.shape
        with python_random(seed), torch_random(seed):
            # `sample` would return tasks that it remembers, which depend on what ran before.
            images, labels = taskset.get_task(taskset.sample_task_description())
        classes = {
            f"class {label}": (labels == label).nonzero()[:, 0].numpy()
            for label in labels.unique().tolist()
        }
        shape.check(f"{split} taskset's", {name: len(places) for name, places in classes.items()})
        rng, groups = np.random.default_rng(seed), list(classes.values())
        chosen = [
            rng.permutation(groups[group])[: shape.per_class]
            for group in rng.permutation(len(groups))[: shape.n_way]
        ]
        members, query_labels = shape.arrange(np.stack(chosen)[None], rng)
        return images[members[0]].float(), query_labels
