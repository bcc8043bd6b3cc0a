"""Few-shot classification with Matching Networks (Vinyals et al., 2016)."""

from typing import Any

import torch
from torch import Tensor, nn

from rankpool.checks import check_at_least
from rankpool.data import DataSpec
from rankpool.data.few_shot import EpisodeData
from rankpool.errors import InputError
from rankpool.networks.matching_head import FullContext, MatchingHead
from rankpool.tasks.base import Task
from rankpool.tasks.scores import Columns, episode_interval

# Pixels embedded at once in evaluation: 256 Omniglot images, whose maps stay in a CPU's cache.
EMBEDDING_PIXELS = 256 * 28 * 28


class MatchingNetwork(Task):
    """Labels a query by its cosine attention over an episode's support images.

    Its batches are `Episodes`.

    Args:
        network: The encoder.
        cosine_scale: Attend by this number times the cosine. By default only the support
            embeddings are normalised, and the query's length is the scale.
        full_context: Condition the embeddings on the whole support set, with LSTMs.
        context_steps: How often a query reads the support, with `full_context`.
    """

    data_class = EpisodeData
    parts = ("network", "head")

    def __init__(
        self,
        network: str | nn.Module = "conv4",
        cosine_scale: float | None = None,
        full_context: bool = False,
        context_steps: int = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(network=network, **kwargs)
        check_at_least(0, cosine_scale=cosine_scale, context_steps=context_steps)

    def create_modules(self, spec: DataSpec, restoring: bool) -> None:
        if not hasattr(self, "network"):
            self.network = self.create_network(spec, None, restoring)
        context = None
        if self.hparams["full_context"]:
            with torch.no_grad():
                features = self.network.eval()(torch.zeros(1, *spec.shape)).shape[1]
            self.network.train()
            context = FullContext(features, self.hparams["context_steps"])
        self.head = MatchingHead(self.hparams["cosine_scale"], context)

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
