"""Episodes drawn by learn2learn's `Taskset` and task transforms."""

import io
import random
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from types import ModuleType

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from rankpool.data.episodes import Draw, EpisodeShape
from rankpool.errors import InputError


def import_learn2learn() -> ModuleType:
    try:
        with redirect_stderr(io.StringIO()):  # gym, which it imports, prints a notice
            import learn2learn
    except ImportError as error:
        raise InputError(
            f"learn2learn cannot be imported ({error}). Install it with "
            "scripts/install-learn2learn, from rankpool's repository."
        ) from error
    return learn2learn


@contextmanager
def python_random(seed: int) -> Iterator[None]:
    """Seed Python's global generator, which learn2learn draws from, and put it back after."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


class _Places(Dataset[tuple[int, int]]):
    """Stands in for the images, so that they are still read a whole batch at a time."""

    def __init__(self, labels: list[int]) -> None:
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[int, int]:
        return index, self.labels[index]


class TasksetSampler:
    """Draws episodes one by one from a `Taskset`."""

    def __init__(self, labels: Tensor, shape: EpisodeShape) -> None:
        data = import_learn2learn().data
        dataset = data.MetaDataset(_Places(labels.tolist()))
        transforms = [
            data.transforms.FusedNWaysKShots(dataset, n=shape.n_way, k=shape.per_class),
            data.transforms.LoadData(dataset),
        ]
        self.shape = shape
        self.taskset = data.Taskset(dataset, transforms, task_collate=list)

    def draw(self, count: int, seed: int) -> Draw:
        chosen = np.empty((count, self.shape.n_way * self.shape.per_class), dtype=np.int64)
        with python_random(seed):
            for episode in chosen:  # a task lists its classes one after another, in random order
                episode[:] = [place for place, _ in self.taskset.sample()]
        by_class = chosen.reshape(count, self.shape.n_way, -1)
        return self.shape.arrange(by_class, np.random.default_rng(seed))
