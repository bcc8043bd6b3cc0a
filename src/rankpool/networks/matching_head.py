"""The attention head of Matching Networks (Vinyals et al., 2016)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FullContext(nn.Module):
    """Re-embeds the support as a sequence, and lets each query read it several times."""

    capturable = False  # cuDNN's LSTM repacks its weights

    def __init__(self, features: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.support_lstm = nn.LSTM(features, features, batch_first=True, bidirectional=True)
        self.query_cell = nn.LSTMCell(2 * features, features)

    def forward(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        forwards, backwards = self.support_lstm(support)[0].chunk(2, -1)
        support = support + forwards + backwards
        original = query.flatten(0, 1)
        hidden, cell = original, torch.zeros_like(original)
        for _ in range(self.steps):
            read = (hidden.view_as(query) @ support.mT).softmax(-1) @ support
            inputs = torch.cat([original, read.flatten(0, 1)], -1)
            hidden, cell = self.query_cell(inputs, (hidden, cell))
            hidden = hidden + original
        return support, hidden.view_as(query)


class MatchingHead(nn.Module):
    """A class's probability is the attention that a query pays to its support images.

    Args:
        scale: With a number, attention is the softmax of that times the cosine. With None, only
            the support is normalised, so the length of the query's embedding is a learned scale.
        context: Full context embeddings, if wanted.
    """

    def __init__(self, scale: float | None = None, context: FullContext | None = None) -> None:
        super().__init__()
        self.scale = scale
        self.context = context

    def forward(self, support: Tensor, labels: Tensor, query: Tensor, n_way: int) -> Tensor:
        """Map support (E, S, D), its labels (S,) and queries (E, Q, D) to log P (E, Q, n_way)."""
        if self.context is not None:
            support, query = self.context(support, query)
        # Half precision cannot tell close cosines apart.
        with torch.autocast(query.device.type, enabled=False):
            dtype = torch.promote_types(query.dtype, torch.float32)
            support, query = F.normalize(support.to(dtype), dim=-1), query.to(dtype)
            if self.scale is not None:
                query = self.scale * F.normalize(query, dim=-1)
            return _logsumexp_by_class((query @ support.mT).log_softmax(-1), labels, n_way)


def _logsumexp_by_class(values: Tensor, labels: Tensor, n_way: int) -> Tensor:
    members = labels[:, None] == torch.arange(n_way, device=labels.device)  # (S, n_way)
    # Each class is shifted by its own largest value, so that an unlikely one does not underflow.
    largest = values.new_full((*values.shape[:-1], n_way), -torch.inf)
    largest.scatter_reduce_(-1, labels.expand_as(values), values.detach(), "amax")
    shifted = values - largest.index_select(-1, labels)
    return (shifted.exp() @ members.to(values.dtype)).log() + largest
