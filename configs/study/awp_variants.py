"""Two other ways to learn rank weights, which the study default_search tries."""

import torch
from torch import Tensor

from rankpool import AWPool2d, register_pool
from rankpool.ops import rank_pool


@register_pool("awp_scale_free")
class ScaleFree(AWPool2d):
    """AWP whose logits gain nothing from making the output larger. Only their gradient differs."""

    def forward(self, x: Tensor) -> Tensor:
        weights = self.weights
        if self.training:
            scale = rank_pool(x[:8].detach(), weights, self.window).float().norm() + 1e-12
            weights = weights * (scale.detach() / scale)
        return rank_pool(x, weights, self.window)


@register_pool("awp_monotone")
class Monotone(AWPool2d):
    """A softmax blend of the means of the k largest values, so that weights fall with the rank."""

    @property
    def weights(self) -> Tensor:
        shares = super().weights
        counts = torch.arange(1, shares.shape[-1] + 1, device=shares.device)
        return (shares / counts).flip(-1).cumsum(-1).flip(-1)
