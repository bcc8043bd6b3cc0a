"""Few-shot classification with Prototypical Networks (Snell et al., 2017)."""

import torch
from torch import Tensor, nn

from rankpool.data import DataSpec
from rankpool.tasks.few_shot import FewShotTask


class PrototypeHead(nn.Module):
    def forward(self, support: Tensor, labels: Tensor, query: Tensor, n_way: int) -> Tensor:
        """Map support (E, S, D), its labels (S,) and queries (E, Q, D) to log P (E, Q, n_way)."""
        # Half precision cannot tell close distances apart.
        with torch.autocast(query.device.type, enabled=False):
            dtype = torch.promote_types(query.dtype, torch.float32)
            members = (torch.arange(n_way, device=labels.device)[:, None] == labels).to(dtype)
            prototypes = members @ support.to(dtype) / members.sum(1, keepdim=True)
            # Minus the squared distances, but for the query's own length, which softmax drops.
            closeness = 2 * query.to(dtype) @ prototypes.mT - prototypes.square().sum(-1)[:, None]
            return closeness.log_softmax(-1)


class PrototypicalNetwork(FewShotTask):
    """Labels a query by its squared distance from the mean of each class's support images."""

    def create_head(self, spec: DataSpec) -> nn.Module:
        return PrototypeHead()
