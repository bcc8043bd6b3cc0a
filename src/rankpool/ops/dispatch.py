"""The entry to rank pooling: checks its arguments and picks a back end."""

import torch
from torch import Tensor

from rankpool.ops import reference
from rankpool.ops.geometry import Window, check_input


def default_backend(device: torch.device | str) -> str:
    """The name of the fastest back end for tensors on this device."""
    return "reference"


def rank_pool(x: Tensor, weights: Tensor, window: Window, backend: str | None = None) -> Tensor:
    """Rank pooling with weights (m,) or (channels, m) of any length m, stretched to each window."""
    check_input(x, window.dims)
    if x.dim() == window.dims + 1:
        return rank_pool(x.unsqueeze(0), weights, window, backend).squeeze(0)
    weights = weights.to(torch.promote_types(x.dtype, torch.float32))
    return reference.rank_pool(x, weights.reshape(-1, weights.shape[-1]), window)
