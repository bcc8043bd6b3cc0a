"""AWP's relatives: other weights on the same fused operator."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from rankpool.checks import check_choice, check_count, check_flag, check_number
from rankpool.errors import InputError
from rankpool.ops import median_weights, rank_pool
from rankpool.ops.geometry import Size
from rankpool.pooling.base import Sharing, WindowPool, at_least_float32, parameter_shape
from rankpool.pooling.constraints import Constrained, clip
from rankpool.pooling.maxima import ranks
from rankpool.pooling.registry import register_pool


class RankPool2d(WindowPool):
    """The base of layers that sum each sorted window with the weights of `rank_weights`."""

    def rank_weights(self, x: Tensor) -> Tensor:
        """The weights, (n,) or (channels, n), largest value first."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return rank_pool(x, self.rank_weights(x), self.window)


@register_pool("median", source="textbook")
class MedianPool2d(RankPool2d):
    """The middle value, or the mean of the two middle ones."""

    def rank_weights(self, x: Tensor) -> Tensor:
        return median_weights(self.window.cells, x.device)


@register_pool("topk", source="Shi, Ye and Wu 2016")
class TopKPool2d(RankPool2d):
    """The mean of the k largest values.

    Args:
        k: By default half of the window, rounded up. At most the whole window counts.
    """

    def __init__(self, kernel_size: Size = 2, *, k: int | None = None, **window: Any) -> None:
        super().__init__(kernel_size, **window)
        cells = self.window.cells
        self.k = (cells + 1) // 2 if k is None else min(check_count("k", k), cells)

    def rank_weights(self, x: Tensor) -> Tensor:
        return ranks(x, self.window).lt_(self.k) / self.k


@register_pool("rank_weighted", source="Shi, Ye and Wu 2016")
class RankWeightedPool2d(RankPool2d):
    """Sorted window times fixed weights that fall geometrically.

    Args:
        alpha: Rank r, from 0, has the weight alpha (1 - alpha)^r.
        normalize: Make the weights sum to 1, which the authors do not.
    """

    def __init__(
        self, kernel_size: Size = 2, *, alpha: float = 0.5, normalize: bool = False, **window: Any
    ) -> None:
        super().__init__(kernel_size, **window)
        self.alpha = check_number("alpha", alpha, 0, 1)
        self.normalize = check_flag("normalize", normalize)
        if alpha == 0 and not normalize:
            raise InputError("alpha=0 makes every weight 0. Raise it, or set normalize.")

    def rank_weights(self, x: Tensor) -> Tensor:
        decay = (1 - self.alpha) ** ranks(x, self.window)
        return decay / decay.sum() if self.normalize else self.alpha * decay


class _LearnedRankPool2d(Constrained, RankPool2d):
    """Stores the weights themselves, not logits, so that a weight can be exactly 0."""

    raw_weights: nn.Parameter

    @property
    def weights(self) -> Tensor:
        raise NotImplementedError

    def rank_weights(self, x: Tensor) -> Tensor:
        return self.weights

    def project(self) -> None:
        self.raw_weights.copy_(self.weights)

    def learned_values(self) -> dict[str, Tensor]:
        return {"weights": self.weights}


@register_pool("ordinal", source="Deliege et al. 2019")
class OrdinalPool2d(_LearnedRankPool2d):
    """Sorted window times learned weights per channel, clipped at 0 and normalised."""

    def __init__(
        self,
        kernel_size: Size = 2,
        *,
        init: Literal["uniform", "avg", "max"] = "uniform",
        sharing: Sharing = "channel",
        channels: int | None = None,
        **window: Any,
    ) -> None:
        super().__init__(kernel_size, **window)
        check_choice("init", init, ("uniform", "avg", "max"))
        shape = (*parameter_shape(sharing, channels), self.window.cells)
        start = torch.rand(shape) if init == "uniform" else torch.ones(shape)
        if init == "max":
            start[..., 1:] = 0
        self.raw_weights = nn.Parameter(_normalized(start))

    @property
    def weights(self) -> Tensor:
        return _normalized(clip(at_least_float32(self.raw_weights), 0))


@register_pool("owa", source="Forcen et al. 2020")
class OWAPool2d(_LearnedRankPool2d):
    """Sorted window times freely learned weights (ordered weighted average).

    Args:
        constrained: Shift the weights until none is negative, and normalise them.
        penalty_weights: The factors of the three `penalties` in the training loss.
    """

    def __init__(
        self,
        kernel_size: Size = 2,
        *,
        constrained: bool = False,
        penalty_weights: Sequence[float] = (0, 0, 0),
        sharing: Sharing = "layer",
        channels: int | None = None,
        **window: Any,
    ) -> None:
        super().__init__(kernel_size, **window)
        self.constrained = check_flag("constrained", constrained)
        if not isinstance(penalty_weights, list | tuple) or len(penalty_weights) != 3:
            raise InputError(f"penalty_weights must be three numbers, not {penalty_weights!r}.")
        self.penalty_weights = [check_number("penalty_weights", c, 0) for c in penalty_weights]
        shape = (*parameter_shape(sharing, channels), self.window.cells)
        self.raw_weights = nn.Parameter(torch.full(shape, 1 / self.window.cells))

    @property
    def weights(self) -> Tensor:
        weights = at_least_float32(self.raw_weights)
        if not self.constrained:
            return weights
        # relu has no gradient at 0, where the shift would cancel that of the smallest weight.
        return _normalized(weights + (-weights.amin(-1, keepdim=True)).relu())

    def penalties(self) -> Tensor:
        """The authors' three optional loss terms: sum away from 1, negative weights, roughness."""
        weights = at_least_float32(self.raw_weights)
        terms = (1 - weights.sum(-1)).abs(), (-weights).relu(), weights.diff().square()
        return torch.stack([term.sum() for term in terms])

    def penalty(self) -> Tensor | None:
        if not any(self.penalty_weights):
            return None
        return torch.stack(list(map(torch.mul, self.penalties(), self.penalty_weights))).sum()


def _normalized(weights: Tensor) -> Tensor:
    """Non-negative weights over their sum, or equal weights if all are 0."""
    weights = weights + (weights.sum(-1, keepdim=True) == 0)
    return weights / weights.sum(-1, keepdim=True)
