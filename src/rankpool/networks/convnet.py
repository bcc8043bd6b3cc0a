"""Networks that alternate convolutions and pools."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from rankpool.checks import check_at_least, check_count, check_number
from rankpool.errors import InputError
from rankpool.networks.blueprint import Blueprint
from rankpool.networks.registry import register_network


class FlattenPixels(nn.Module):
    """Flatten pixel by pixel, which copies nothing when the input is channels-last."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)


class _Stack:
    """Collects named layers, and follows the shape of the map through them."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.layers: OrderedDict[str, nn.Module] = OrderedDict()
        self.channels, (self.height, self.width) = blueprint.channels, blueprint.size

    def convolve(self, stage: int, width: int, kernel_size: int, padding: int, bias: bool) -> None:
        check_at_least(1, width=width, kernel_size=kernel_size)
        check_at_least(0, padding=padding)
        conv = nn.Conv2d(self.channels, width, kernel_size, padding=padding, bias=bias)
        self.layers[f"conv{stage}"] = conv
        shrink = kernel_size - 1 - 2 * padding
        self._reshape(width, self.height - shrink, self.width - shrink)

    def pool(self, stage: int, last: bool) -> None:
        pools = self.blueprint.pools
        if last and pools.global_name:
            self.layers[f"pool{stage}"] = pools.final(self.channels, (self.height, self.width))
            self._reshape(self.channels, 1, 1)
        else:
            self.layers[f"pool{stage}"] = pools.halving(self.channels)
            self._reshape(self.channels, self.height // 2, self.width // 2)

    def finish(self, hidden: Sequence[int] = (), dropout: float = 0.0) -> nn.Sequential:
        self.layers["flatten"] = FlattenPixels()
        features = self.channels * self.height * self.width
        for index, units in enumerate(hidden, 1):
            self.layers[f"linear{index}"] = nn.Linear(features, check_count("hidden", units))
            self.layers[f"linear_relu{index}"] = nn.ReLU(inplace=True)
            if dropout:
                self.layers[f"dropout{index}"] = nn.Dropout(check_number("dropout", dropout, 0, 1))
            features = units
        if self.blueprint.outputs is not None:
            self.layers["classifier"] = nn.Linear(features, self.blueprint.outputs)
        return nn.Sequential(self.layers)

    def _reshape(self, channels: int, height: int, width: int) -> None:
        if min(height, width) < 1:
            raise InputError(
                "Images of {}x{} are too small for this network: nothing is left after {}".format(
                    *self.blueprint.size, next(reversed(self.layers))
                )
            )
        self.channels, self.height, self.width = channels, height, width


@register_network("convnet")
def convnet(
    blueprint: Blueprint,
    widths: Sequence[int] = (32, 64),
    kernel_size: int = 3,
    padding: int | None = None,
    hidden: Sequence[int] = (128,),
    dropout: float = 0.0,
    batch_norm: bool = False,
) -> nn.Module:
    """Convolution, ReLU and pool for each width, then linear layers.

    Args:
        padding: By default, what keeps the map's size.
        batch_norm: Normalise after each pool. Without it, rank weights also learn a scale.
    """
    stack = _Stack(blueprint)
    padding = kernel_size // 2 if padding is None else padding
    for stage, width in enumerate(widths, 1):
        stack.convolve(stage, width, kernel_size, padding, bias=True)
        stack.layers[f"relu{stage}"] = nn.ReLU(inplace=True)
        stack.pool(stage, last=stage == len(widths))
        if batch_norm:
            stack.layers[f"norm{stage}"] = nn.BatchNorm2d(width)
    return stack.finish(hidden, dropout)


@register_network("lenet")
def lenet(blueprint: Blueprint) -> nn.Module:
    """LeNet-5's sizes, with ReLU."""
    return convnet(blueprint, widths=(6, 16), kernel_size=5, padding=0, hidden=(120, 84))


@register_network("conv4")
def conv4(blueprint: Blueprint, width: int = 64, blocks: int = 4) -> nn.Module:
    """The usual few-shot encoder: blocks of 3x3 convolution, batch norm, ReLU and pool."""
    stack = _Stack(blueprint)
    for stage in range(1, blocks + 1):
        stack.convolve(stage, width, kernel_size=3, padding=1, bias=False)
        stack.layers[f"norm{stage}"] = nn.BatchNorm2d(width)
        stack.layers[f"relu{stage}"] = nn.ReLU(inplace=True)
        stack.pool(stage, last=stage == blocks)
    return stack.finish()
