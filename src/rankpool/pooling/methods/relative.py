"""Methods that weigh a value against the rest of its window: DPP, adaPool and Lp."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rankpool.checks import check_count, check_flag, check_number
from rankpool.errors import InputError
from rankpool.ops.geometry import Size
from rankpool.pooling.base import (
    Pool2d,
    Sharing,
    channel_parameter,
    map_size,
    per_channel,
    without_autocast,
)
from rankpool.pooling.constraints import Constrained, clip
from rankpool.pooling.methods.cells import Cells, run
from rankpool.pooling.methods.softmax_sum import softmax_sum_of_cells, softmax_sum_of_maps
from rankpool.pooling.methods.standard import StridedConv2d
from rankpool.pooling.registry import register_pool


@register_pool("dpp", source="Saeedan et al. 2018")
class DetailPreservingPool2d(Pool2d):
    """Values weighted by their distance from a reference: detail-preserving pooling.

    F = alpha + (v / mean v)^(lambda / 2), with v = (x - reference)^2 + 0.001.

    Args:
        full: Take the reference from a learned depthwise convolution, not the window's mean.
        symmetric: Reward values below the reference as well as those above.
    """

    def __init__(
        self,
        kernel_size: Size = 2,
        *,
        channels: int,
        full: bool = False,
        symmetric: bool = True,
        **window: Any,
    ) -> None:
        super().__init__(kernel_size, **window)
        self.symmetric = check_flag("symmetric", symmetric)
        bound = check_count("channels", channels) ** -0.5
        self.log_alpha = nn.Parameter(torch.empty(channels).uniform_(-bound, bound))
        self.log_lambda = nn.Parameter(torch.empty(channels).uniform_(-bound, bound))
        self.reference = None
        if check_flag("full", full):
            self.reference = StridedConv2d(
                kernel_size, channels=channels, depthwise=True, bias=False, **window
            )
            nn.init.kaiming_normal_(self.reference.conv.weight)

    def pool(self, x: Tensor) -> Tensor:
        cells = Cells(x, self.window)
        values = cells.split(x)
        reference = mean = cells.mean(values)
        # Spread over one sample, since broadcasting over a few innermost channels is slow.
        sample = torch.ones_like(mean[:1])
        log_alpha = sample * per_channel(self.log_alpha, x).clamp(max=10)
        power = sample * (per_channel(self.log_lambda, x).exp() / 2)
        if self.reference is not None:
            with without_autocast(x):
                reference = self.reference(x.to(self.log_alpha.dtype))
        gaps = [value - reference for value in values]
        spreads = [(gap if self.symmetric else gap.relu_()).square().add_(1e-3) for gap in gaps]
        detail = softmax_sum_of_cells(cells, values, [power * spread.log() for spread in spreads])
        # F's two terms give the mean and `detail`. They mix by their totals, taken as logarithms.
        odds = detail.log_mean(cells) - power * cells.mean(spreads).log() - log_alpha
        return torch.lerp(mean, detail.value, odds.sigmoid())

    def learned_values(self) -> dict[str, Tensor]:
        return {"alpha": self.log_alpha.clamp(max=10).exp(), "lambda": self.log_lambda.exp()}


@register_pool("adapool", source="Stergiou and Poppe 2021")
class AdaPool2d(Constrained, Pool2d):
    """A learned blend of SoftPool and weighting by likeness to the window's mean.

    Args:
        beta: The share of the likeness term at the start; by default a standard normal draw.
            It is clipped to [0, 1], and stays there.
        output_size: If given, each output cell has its own beta, and the size is then fixed.
    """

    def __init__(
        self,
        kernel_size: Size = 2,
        *,
        beta: float | None = None,
        output_size: Size | None = None,
        **window: Any,
    ) -> None:
        super().__init__(kernel_size, **window)
        shape = (1,) if output_size is None else map_size("output_size", output_size)
        if beta is None:
            self.beta = nn.Parameter(torch.randn(shape).clamp(0, 1))
        else:
            self.beta = nn.Parameter(torch.full(shape, check_number("beta", beta, 0, 1)))

    def pool(self, x: Tensor) -> Tensor:
        size = self.window.output_size(x.shape[2:])
        if self.beta.ndim == 2 and self.beta.shape != size:
            raise InputError(
                f"'adapool' has output_size={tuple(self.beta.shape)}, but this input gives {size}."
            )
        cells = Cells(x, self.window)
        values = cells.split(x)
        mean = cells.mean(values)
        # A mean too small to invert counts as 0, which no value is like.
        inverse = 1 / torch.where(mean.abs() < 1e-15, math.inf, mean)
        likeness = [run(_Likeness, value, inverse) for value in values]
        alike = softmax_sum_of_cells(cells, values, likeness).value
        soft = softmax_sum_of_cells(cells, values, values).value
        return torch.lerp(soft, alike, clip(self.beta, 0, 1).to(x.dtype))

    def project(self) -> None:
        self.beta.clamp_(0, 1)

    def learned_values(self) -> dict[str, Tensor]:
        return {"beta": clip(self.beta, 0, 1).mean()}


class _Likeness(torch.autograd.Function):
    """2 |x m| / (x^2 + m^2), from x and 1 / m so that nothing large is squared.

    Autograd would keep three more maps for the backward pass.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, inverse: Tensor) -> Tensor:
        ratio = x * inverse
        return ratio.abs().div_(_half_one_plus_square(ratio))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, inverse = ctx.saved_tensors
        ratio = x * inverse
        height = _half_one_plus_square(ratio).reciprocal_()
        grad_ratio = (height - 1).mul_(height).mul_(ratio.sign()).mul_(grad)
        return grad_ratio * inverse, grad_ratio * x


def _half_one_plus_square(x: Tensor) -> Tensor:
    return torch.addcmul(x.new_full((), 0.5), x, x, value=0.5)


@register_pool("lp", source="Gulcehre et al. 2014")
class LpPool2d(Pool2d):
    """The p-norm mean of the magnitudes, with p learned or fixed.

    Args:
        p: The order at the start. It is stored as rho, with p = 1 + softplus(rho).
    """

    def __init__(
        self,
        kernel_size: Size = 2,
        *,
        p: float = 2.0,
        frozen: bool = False,
        sharing: Sharing = "layer",
        channels: int | None = None,
        **window: Any,
    ) -> None:
        super().__init__(kernel_size, **window)
        excess = max(check_number("p", p, low=1) - 1, 1e-20)
        rho = excess + math.log(-math.expm1(-excess))  # the inverse of softplus
        self.rho = channel_parameter(rho, sharing, channels, frozen)

    def pool(self, x: Tensor) -> Tensor:
        p = 1 + F.softplus(per_channel(self.rho, x))
        cells = Cells(x, self.window)
        # The sum of |x|^p is the total importance for log F = p log |x|, which cannot overflow.
        logits = p * x.abs().add_(1e-11).log()
        return (softmax_sum_of_maps(cells, x.detach(), logits).log_mean(cells) / p).exp()

    def learned_values(self) -> dict[str, Tensor]:
        return {"p": 1 + F.softplus(self.rho).squeeze(0)}
