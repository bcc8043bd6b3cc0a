"""Pooling by importance, y = sum F(x) x / sum F(x), and the methods that are just an F."""

from contextlib import nullcontext
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rankpool.checks import check_count, check_flag, check_number
from rankpool.errors import InputError
from rankpool.ops.geometry import Size, Window, check_input, dense, is_channels_last, make_window
from rankpool.pooling.base import (
    Pool2d,
    Sharing,
    at_least_float32,
    channel_parameter,
    per_channel,
    without_autocast,
)
from rankpool.pooling.methods.cells import Cells
from rankpool.pooling.methods.softmax_sum import softmax_sum_of_maps
from rankpool.pooling.registry import register_pool


def importance_pool2d(
    x: Tensor,
    log_importance: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Return sum F x / sum F over each window of `F.max_pool2d`, given log F for each cell.

    Logarithms of any size are safe. Padding has no weight, and a window where F is 0 throughout
    gives its mean. Sums are in float32 or wider, and the result has the dtype of `x`.

    Args:
        x: (N, C, H, W) or (C, H, W).
        log_importance: Broadcasts to the shape of `x`.
    """
    check_input(x, 2)
    window = make_window(2, kernel_size, stride, padding, dilation, ceil_mode)
    wide = at_least_float32(x)
    return _pool(wide, _finite(log_importance.to(wide.dtype)), window).to(x.dtype, copy=True)


def _finite(logits: Tensor) -> Tensor:
    largest = torch.finfo(logits.dtype).max
    return F.hardtanh(logits, -largest, largest)  # inf - inf would be NaN


def _pool(x: Tensor, logits: Tensor, window: Window) -> Tensor:
    try:
        logits = logits.expand_as(x)
    except RuntimeError:
        raise InputError(
            f"The importance has the shape {tuple(logits.shape)}, "
            f"which does not broadcast to the input's, {tuple(x.shape)}."
        ) from None
    return softmax_sum_of_maps(Cells(x, window), x, logits).value


class ImportancePool2d(Pool2d):
    """The base of layers that compute `importance_pool2d`.

    A subclass defines `importance`, or `log_importance` where F may overflow. Either takes a
    batch (N, C, H, W) in float32 or wider, and returns a map that broadcasts to it.

    Attributes:
        always_finite: Set it if log F is never infinite, to save a pass over the map.
    """

    always_finite: ClassVar[bool] = False

    def importance(self, x: Tensor) -> Tensor:
        """F for each cell. Negative values count as 0."""
        raise NotImplementedError(f"{type(self).__name__} must define importance or log_importance")

    def log_importance(self, x: Tensor) -> Tensor:
        """log F for each cell."""
        tiny = torch.finfo(x.dtype).tiny
        return F.threshold(self.importance(x).to(x.dtype), tiny, tiny).log()

    def pool(self, x: Tensor) -> Tensor:
        logits = self.log_importance(x).to(x.dtype)
        return _pool(x, logits if self.always_finite else _finite(logits), self.window)


@register_pool("softpool", source="Stergiou et al. 2021")
class SoftPool2d(ImportancePool2d):
    """Values weighted by exp(x)."""

    always_finite = True

    def log_importance(self, x: Tensor) -> Tensor:
        return x


@register_pool("exp", source="Zhao and He")
class ExpPool2d(ImportancePool2d):
    """Values weighted by exp(beta x), with beta learned or fixed."""

    always_finite = True

    def __init__(
        self,
        kernel_size: Size = 2,
        *,
        beta: float = 1.0,
        frozen: bool = False,
        sharing: Sharing = "layer",
        channels: int | None = None,
        **window: Any,
    ) -> None:
        super().__init__(kernel_size, **window)
        self.beta = channel_parameter(check_number("beta", beta), sharing, channels, frozen)

    def log_importance(self, x: Tensor) -> Tensor:
        return per_channel(self.beta, x) * x

    def learned_values(self) -> dict[str, Tensor]:
        return {"beta": self.beta.squeeze(0)}


@register_pool("entropy", source="after Zhu et al. 2019")
class EntropyPool2d(ImportancePool2d):
    """Values weighted by how common they are in their map (our interpretation).

    Args:
        bins: The number of equal bins between each map's smallest and largest value.
        hard: Return the window's most common value, the first on a tie, instead of a mean.
    """

    always_finite = True

    def __init__(
        self, kernel_size: Size = 2, *, bins: int = 16, hard: bool = False, **window: Any
    ) -> None:
        super().__init__(kernel_size, **window)
        self.bins = check_count("bins", bins)
        self.hard = check_flag("hard", hard)

    def log_importance(self, x: Tensor) -> Tensor:
        maps = x.detach().contiguous().flatten(2)
        low, high = maps.amin(2, keepdim=True), maps.amax(2, keepdim=True)
        extent = (high - low).clamp(min=torch.finfo(x.dtype).tiny)
        bins = (maps - low).mul_(self.bins).div_(extent).long().clamp_(0, self.bins - 1)
        counts = bins.new_zeros(*maps.shape[:2], self.bins)
        counts.scatter_add_(2, bins, bins.new_ones(()).expand_as(bins))
        return dense(counts.to(x.dtype).log().gather(2, bins).view(x.shape), is_channels_last(x))

    def pool(self, x: Tensor) -> Tensor:
        if not self.hard:
            return super().pool(x)
        _, places = F.max_pool2d(self.log_importance(x), *self.window, return_indices=True)
        return x.flatten(2).gather(2, places.flatten(2)).view_as(places)


@register_pool("lip", source="Gao, Wang and Wu 2019")
class LocalImportancePool2d(ImportancePool2d):
    """Values weighted by a small convolutional network's scores.

    Args:
        bottleneck: The width of a 1x1, 3x3, 1x1 network (the authors' is 128), in place of
            one 3x3 convolution.
    """

    always_finite = True

    def __init__(
        self, kernel_size: Size = 2, *, channels: int, bottleneck: int | None = None, **window: Any
    ) -> None:
        super().__init__(kernel_size, **window)
        channels = check_count("channels", channels)
        self.hidden = nn.Sequential()
        shape = (channels, channels, 3, 3)
        if bottleneck is not None:
            width = check_count("bottleneck", bottleneck)
            for inputs, side in ((channels, 1), (width, 3)):
                conv = nn.Conv2d(inputs, width, side, padding=side // 2, bias=False)
                self.hidden.extend([conv, _InstanceNorm(width), nn.ReLU()])
            shape = (channels, width, 1, 1)
        # Not an nn.Conv2d, so that a model-wide init leaves it at zero: average pooling.
        self.weight = nn.Parameter(torch.zeros(shape))
        self.norm = _InstanceNorm(channels)

    def log_importance(self, x: Tensor) -> Tensor:
        # Near the start the norm multiplies gradients by 300, which float16 has no room for.
        overflows = not x.is_meta and torch.get_autocast_dtype(x.device.type) == torch.float16
        with without_autocast(x) if overflows else nullcontext():
            hidden = self.hidden(x.to(self.weight.dtype))
            scores = self.norm(F.conv2d(hidden, self.weight, padding=self.weight.shape[-1] // 2))
        return 12 * at_least_float32(scores).sigmoid()

    def learned_values(self) -> dict[str, Tensor]:
        return {}


class _InstanceNorm(nn.Module):
    """Affine instance normalisation that, unlike torch's, takes a 1x1 map."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return torch.group_norm(x.to(self.weight.dtype), len(self.weight), self.weight, self.bias)
