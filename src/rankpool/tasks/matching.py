"""Few-shot classification with Matching Networks (Vinyals et al., 2016)."""

from typing import Any

import torch
from torch import Tensor

from rankpool.data import Episodes
from rankpool.data.few_shot import EpisodeData
from rankpool.errors import require_at_least
from rankpool.networks.matching_head import configured_head
from rankpool.tasks.base import Task
from rankpool.tasks.scores import EpisodeInterval

# Pixels embedded at once in evaluation: 256 Omniglot images, whose maps stay in a CPU's cache.
EMBEDDING_PIXELS = 256 * 28 * 28


class MatchingNetwork(Task):
    """Labels a query by its cosine attention over an episode's support images.

    Args:
        network: The encoder.
        cosine_scale: Attend by this number times the cosine. By default only the support
            embeddings are normalised, and the query's length is the scale.
        full_context: Condition the embeddings on the whole support set, with LSTMs.
        context_steps: How often a query reads the support, with `full_context`.
    """

    data_class = EpisodeData

    def __init__(
        self,
        network: str = "conv4",
        cosine_scale: float | None = None,
        full_context: bool = False,
        context_steps: int = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(network=network, **kwargs)
        require_at_least(0, cosine_scale=cosine_scale, context_steps=context_steps)

    def create_modules(self, restoring: bool) -> None:
        self.network = self.create_network(None, restoring)
        self.head = configured_head(self.hparams, self.network, self.spec.shape)

    def embed(self, images: Tensor) -> Tensor:
        if self.training:
            return self.network(images)
        # Batch norm uses its running statistics here, so an embedding depends on its image alone.
        count = max(1, EMBEDDING_PIXELS // (self.spec.height * self.spec.width))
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

    def inputs(self, batch: Episodes) -> tuple[Tensor, ...]:
        return batch.images, batch.support, batch.query

    def test_meters(self, batch: Episodes) -> dict[str, Any]:
        return {"interval": EpisodeInterval(n_query=batch.labels.shape[1])}

    def measure(self, meters: dict[str, Any], batch: Episodes, predicted: Tensor) -> None:
        meters["interval"].update(predicted == batch.labels)
