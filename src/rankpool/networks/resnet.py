"""The CIFAR form of ResNet-18 (He et al., 2016), and a ResNet-9 after David Page's (2018)."""

from collections import OrderedDict

from torch import Tensor, nn

from rankpool.checks import check_count
from rankpool.errors import InputError
from rankpool.networks.blueprint import Blueprint, PoolFactory
from rankpool.networks.registry import register_network


class Block(nn.Module):
    """A residual block. One that widens the map also halves it.

    With `pools`, it halves by a stride-1 convolution followed by a pool, and its shortcut pools
    first. Without, both convolutions have stride 2, as in the original network.
    """

    def __init__(self, inputs: int, width: int, pools: PoolFactory | None = None) -> None:
        super().__init__()
        stride = 2 if inputs != width and pools is None else 1
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
        self.pool = pools.halving(width) if pools else nn.Identity()
        self.norm1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(width)
        self.shortcut = nn.Sequential()
        if pools:
            self.shortcut.add_module("pool", pools.halving(inputs))
        if inputs != width:
            self.shortcut.add_module("conv", nn.Conv2d(inputs, width, 1, stride, bias=False))
            self.shortcut.add_module("norm", nn.BatchNorm2d(width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm1(self.pool(self.conv1(x))).relu_()
        return self.norm2(self.conv2(y)).add_(self.shortcut(x)).relu_()


@register_network("resnet18")
def resnet18(blueprint: Blueprint, width: int = 64) -> nn.Module:
    """A 3x3 stem, four stages of two blocks, and a global pool. `strided` is the original."""
    check_count("width", width)
    strided = blueprint.pools.window_name(usual="strided") == "strided"
    height, across = (-(-side // 8) if strided else side // 8 for side in blueprint.size)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(blueprint.channels, width, 3, padding=1, bias=False),
        norm=nn.BatchNorm2d(width),
        relu=nn.ReLU(inplace=True),
        stage1=nn.Sequential(Block(width, width), Block(width, width)),
    )
    for stage in (2, 3, 4):
        first = Block(width, 2 * width, None if strided else blueprint.pools)
        width *= 2
        layers[f"stage{stage}"] = nn.Sequential(first, Block(width, width))
    return _finish(layers, blueprint, width, (height, across))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _unit(inputs: int, width: int, pools: PoolFactory | None = None) -> nn.Module:
    """Pooling comes before the norm and the ReLU, which then have a quarter of the work."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(inputs, width, 3, padding=1, bias=False)
    )
    if pools:
        layers["pool"] = pools.halving(width)
    layers.update(norm=nn.BatchNorm2d(width), relu=nn.ReLU(inplace=True))
    return nn.Sequential(layers)


@register_network("resnet9")
def resnet9(blueprint: Blueprint, width: int = 64) -> nn.Module:
    """A stem, then three stages that pool. The first and the last add a residual pair."""
    check_count("width", width)
    layers: OrderedDict[str, nn.Module] = OrderedDict(stem=_unit(blueprint.channels, width))
    for stage in (1, 2, 3):
        layers[f"stage{stage}"] = _unit(width, 2 * width, blueprint.pools)
        width *= 2
        if stage != 2:
            layers[f"residual{stage}"] = Residual(_unit(width, width), _unit(width, width))
    return _finish(layers, blueprint, width, (blueprint.size[0] // 8, blueprint.size[1] // 8))


def _finish(
    layers: OrderedDict[str, nn.Module], blueprint: Blueprint, width: int, size: tuple[int, int]
) -> nn.Module:
    """Add the global pool, for a map of this size, and the classifier."""
    if not min(size):
        raise InputError("A ResNet needs images of 8x8 or more, not {}x{}".format(*blueprint.size))
    layers["pool"] = blueprint.pools.final(width, size)
    layers["flatten"] = nn.Flatten()
    if blueprint.outputs is not None:
        layers["classifier"] = nn.Linear(width, blueprint.outputs)
    return nn.Sequential(layers)
