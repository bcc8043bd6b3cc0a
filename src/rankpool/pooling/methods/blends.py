"""Blends of max and average pooling: y = a max + (1 - a) avg."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rankpool.checks import check_count, check_number
from rankpool.ops.geometry import Size, Window
from rankpool.pooling.base import Pool2d, Sharing, channel_parameter, correlate
from rankpool.pooling.constraints import Constrained, clip
from rankpool.pooling.maxima import blend, blend_weights
from rankpool.pooling.methods.ranked import RankPool2d
from rankpool.pooling.registry import register_pool


def _blend_each_window(x: Tensor, window: Window, ratios: Tensor) -> Tensor:
    return torch.lerp(blend(x, window, 0.0), blend(x, window, 1.0), ratios.to(x.dtype))


@register_pool("mixed", source="Lee, Gallagher and Tu 2016")
class MixedPool2d(Constrained, RankPool2d):
    """A learned blend of max and average.

    Args:
        ratio: The share of max pooling at the start. It stays within [0, 1].
    """

    def __init__(
        self,
        kernel_size: Size = 2,
        *,
        ratio: float = 0.5,
        sharing: Sharing = "layer",
        channels: int | None = None,
        **window: Any,
    ) -> None:
        super().__init__(kernel_size, **window)
        self.ratio = channel_parameter(check_number("ratio", ratio, 0, 1), sharing, channels)

    def rank_weights(self, x: Tensor) -> Tensor:
        return blend_weights(clip(self.ratio, 0, 1).squeeze(0), x, self.window)

    def project(self) -> None:
        self.ratio.clamp_(0, 1)

    def learned_values(self) -> dict[str, Tensor]:
        return {"ratio": clip(self.ratio, 0, 1).squeeze(0)}


@register_pool("random_mixed", source="Yu et al. 2014")
class RandomMixedPool2d(RankPool2d):
    """Max or average by a coin per channel; in evaluation, whichever won more often."""

    lead: Tensor

    def __init__(self, kernel_size: Size = 2, *, channels: int, **window: Any) -> None:
        super().__init__(kernel_size, **window)
        # Each channel's draws of max, less its draws of average.
        lead = torch.zeros(check_count("channels", channels), dtype=torch.int64)
        self.register_buffer("lead", lead)

    def rank_weights(self, x: Tensor) -> Tensor:
        if not self.training:
            return blend_weights(self.lead >= 0, x, self.window)
        coins = torch.randint_like(self.lead, 2)
        self.lead.add_(2 * coins - 1)
        return blend_weights(coins, x, self.window)


@register_pool("hybrid", source="Tong, Aihara and Tanaka 2016")
class HybridPool2d(Pool2d):
    """Max or average by a coin per window; in evaluation, their expected blend.

    Args:
        p: The probability of max pooling.
    """

    def __init__(self, kernel_size: Size = 2, *, p: float = 0.5, **window: Any) -> None:
        super().__init__(kernel_size, **window)
        self.p = check_number("p", p, 0, 1)

    def pool(self, x: Tensor) -> Tensor:
        if not self.training:
            return blend(x, self.window, self.p)
        return _blend_each_window(x, self.window, self.draw_per_window(x).lt_(self.p))


@register_pool("gated", source="Lee, Gallagher and Tu 2016")
class GatedPool2d(Pool2d):
    """A blend of max and average that a learned mask sets for each window."""

    def __init__(self, kernel_size: Size = 2, **window: Any) -> None:
        super().__init__(kernel_size, **window)
        self.mask = nn.Parameter(0.1 * torch.randn(self.window.cells))

    def pool(self, x: Tensor) -> Tensor:
        widths = self.window.pad_widths(x.shape[2:])
        padded = F.pad(x, widths) if any(width > 0 for width in widths) else x
        gate = correlate(padded, self.mask.view(self.kernel_size), self.stride, self.dilation)
        return _blend_each_window(x, self.window, gate.sigmoid())

    def learned_values(self) -> dict[str, Tensor]:
        return {"mask": self.mask}
