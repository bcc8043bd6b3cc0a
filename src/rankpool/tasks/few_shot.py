"""What the few-shot tasks share: everything but the head."""

from typing import Any

import torch
from torch import Tensor, nn

from rankpool.data import DataSpec
from rankpool.data.few_shot import EpisodeData
from rankpool.errors import InputError
from rankpool.tasks.base import Task
from rankpool.tasks.scores import Columns, episode_interval

# Pixels embedded at once in evaluation: 256 Omniglot images, whose maps stay in a CPU's cache.
EMBEDDING_PIXELS = 256 * 28 * 28


class FewShotTask(Task):
    """Embeds the images of `Episodes`, and lets a head label the queries from the support.

    Args:
        network: The encoder.
    """

    data_class = EpisodeData
    parts = ("network", "head")
    mixed_replay_is_exact = True  # a tolerance could hide bfloat16 rounding in its float32 head

    def __init__(self, network: str | nn.Module = "conv4", **kwargs: Any) -> None:
        super().__init__(network=network, **kwargs)
        if self.hparams["select_by"] == "balanced_accuracy":
            raise InputError("Episodes are balanced already. Select by accuracy or by loss.")

    def create_head(self, spec: DataSpec) -> nn.Module:
        """A module from support (E, S, D), labels (S,), queries (E, Q, D) and n_way to log P."""
        raise NotImplementedError

    def create_modules(self, spec: DataSpec, restoring: bool) -> None:
        if not hasattr(self, "network"):
            self.network = self.create_network(spec, None, restoring)
        self.head = self.create_head(spec)

    def embed(self, images: Tensor) -> Tensor:
        if self.training:
            return self.network(images)
        # Batch norm uses its running statistics here, so an embedding depends on its image alone.
        count = max(1, EMBEDDING_PIXELS // images.shape[2:].numel())
        return torch.cat([self.network(part) for part in images.split(count)])

    def forward(self, images: Tensor, support: Tensor, query: Tensor) -> Tensor:
        """Map the fields of `Episodes` to log-probabilities (E, n_query, n_way)."""
        episodes, n_way, n_shot = support.shape
        embeddings = self.embed(images)
        support, query = (
            embeddings.index_select(0, places.flatten()).view(episodes, -1, embeddings.shape[1])
            for places in (support, query)
        )
        labels = torch.arange(n_way * n_shot, device=images.device) // n_shot
        return self.head(support, labels, query, n_way)

    def unpack(self, batch: Any) -> tuple[tuple[Tensor, ...], Tensor]:
        if len(batch) != 4:
            raise InputError("A few-shot batch is (images, labels, support, query): see Episodes.")
        images, labels, support, query = batch
        return (images, support, query), labels

    def summarize(self, samples: Columns) -> dict[str, Any]:
        hits = samples["predicted"] == samples["labels"]
        return super().summarize(samples) | (episode_interval(hits) if self.trainer.testing else {})
