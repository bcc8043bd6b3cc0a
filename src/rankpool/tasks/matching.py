"""Few-shot classification with Matching Networks (Vinyals et al., 2016)."""

from typing import Any

import torch
from torch import nn

from rankpool.checks import check_at_least
from rankpool.data import DataSpec
from rankpool.networks.matching_head import FullContext, MatchingHead
from rankpool.tasks.few_shot import FewShotTask


class MatchingNetwork(FewShotTask):
    """Labels a query by its cosine attention over an episode's support images.

    Args:
        network: The encoder.
        cosine_scale: Attend by this number times the cosine. By default only the support
            embeddings are normalised, and the query's length is the scale.
        full_context: Condition the embeddings on the whole support set, with LSTMs.
        context_steps: How often a query reads the support, with `full_context`.
    """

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

    def create_head(self, spec: DataSpec) -> nn.Module:
        context = None
        if self.hparams["full_context"]:
            with torch.no_grad():
                features = self.network.eval()(torch.zeros(1, *spec.shape)).shape[1]
            self.network.train()
            context = FullContext(features, self.hparams["context_steps"])
        return MatchingHead(self.hparams["cosine_scale"], context)
