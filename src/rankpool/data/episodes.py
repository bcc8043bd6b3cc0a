"""Few-shot episodes, drawn as indices."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rankpool.checks import check_at_least
from rankpool.errors import InputError


class Episodes(NamedTuple):
    """A batch of E episodes. `support` and `query` index `images`, which episodes may share."""

    images: Tensor  # (M, C, H, W), normalised
    labels: Tensor  # (E, n_query): the place of each query's class in `support`
    support: Tensor  # (E, n_way, n_shot)
    query: Tensor  # (E, n_query)


class Draw(NamedTuple):
    """E episodes as places in a split, each with its support, class by class, then its queries."""

    members: Tensor  # (E, n_way * n_shot + n_query)
    labels: Tensor  # (E, n_query)


@dataclass(frozen=True)
class EpisodeShape:
    """`n_query` counts the queries of a whole episode; they are spread evenly over its classes."""

    n_way: int
    n_shot: int
    n_query: int

    def __post_init__(self) -> None:
        check_at_least(2, n_way=self.n_way)
        check_at_least(1, n_shot=self.n_shot, n_query=self.n_query)

    @property
    def size(self) -> int:
        return self.n_way * self.n_shot + self.n_query

    @property
    def per_class(self) -> int:
        """The most images that one class gives to an episode."""
        return self.n_shot + -(-self.n_query // self.n_way)

    def check(self, split: str, sizes: dict[str, int]) -> None:
        """Refuse a split, given as images per class, that cannot fill an episode."""
        if len(sizes) < self.n_way:
            raise InputError(
                f"{self.n_way}-way episodes need {self.n_way} classes, "
                f"but the {split} split has {len(sizes)}"
            )
        name, fewest = min(sizes.items(), key=lambda item: item[1])
        if fewest < self.per_class:
            raise InputError(
                f"n_shot={self.n_shot} and n_query={self.n_query} need {self.per_class} images "
                f"of a class, but {name} in the {split} split has {fewest}"
            )

    def arrange(self, chosen: np.ndarray, rng: np.random.Generator) -> Draw:
        """Divide distinct images (E, n_way, per_class) into support and queries."""
        count = len(chosen)
        asked = rng.permuted(np.tile(np.arange(self.n_way), (count, 1)), axis=1)
        rounds, places = np.divmod(np.arange(self.n_query), self.n_way)
        labels = np.ascontiguousarray(asked[:, places])
        queries = chosen[np.arange(count)[:, None], labels, self.n_shot + rounds]
        support = chosen[:, :, : self.n_shot].reshape(count, -1)
        return Draw(torch.from_numpy(np.hstack([support, queries])), torch.from_numpy(labels))

    def batch(self, images: Tensor, labels: Tensor, places: Tensor | None = None) -> Episodes:
        """Make a batch from images in the order of `Draw.members`, or at the given places."""
        if places is None:
            places = torch.arange(len(images), device=images.device).view(-1, self.size)
        support = places[:, : -self.n_query].unflatten(1, (self.n_way, self.n_shot))
        return Episodes(images, labels, support, places[:, -self.n_query :])


def _distinct(limits: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """For every limit, `count` distinct numbers below it, in random order.

    Floyd's algorithm, whose cost does not depend on the limits.
    """
    chosen = np.empty((count, *limits.shape), dtype=np.int64)
    for step in range(count):
        top = limits - count + step
        candidate = rng.integers(top + 1)
        chosen[step] = np.where((chosen[:step] == candidate).any(0), top, candidate)
    return rng.permuted(np.moveaxis(chosen, 0, -1), axis=-1)


class EpisodeSampler:
    """Draws any number of episodes at once, by indexing."""

    def __init__(self, labels: Tensor, shape: EpisodeShape) -> None:
        self.shape = shape
        self.by_class = labels.argsort(stable=True).numpy()
        self.sizes = labels.unique(return_counts=True)[1].numpy()
        self.starts = self.sizes.cumsum() - self.sizes

    def draw(self, count: int, seed: int) -> Draw:
        rng = np.random.default_rng(seed)
        classes = _distinct(np.full(count, len(self.sizes)), self.shape.n_way, rng)
        within = _distinct(self.sizes[classes], self.shape.per_class, rng)
        return self.shape.arrange(self.by_class[self.starts[classes][..., None] + within], rng)
