"""Recognising the modules that `swap_pooling` can replace."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from rankpool.errors import InputError
from rankpool.ops.geometry import Window, make_window
from rankpool.pooling.methods.standard import GlobalMaxPool2d
from rankpool.pooling.swap.adapters import (
    PooledConv2d,
    Reshaped,
    SamePadded,
    ZeroPadded,
    pools_first,
)

Kind = Literal["max", "avg"]


@dataclass(frozen=True)
class Site:
    """What a replacement for one module has to be.

    Attributes:
        window: The replacement's window, or None for a global pool.
        wrap: Turns the new pool into a stand-in for the module.
        channels: The width, where the module itself tells it.
        channel_axis: Otherwise, where its input shows the width.
    """

    kind: Kind
    window: Window | None
    wrap: Callable[[nn.Module], nn.Module] = lambda pool: pool
    channels: int | None = None
    channel_axis: int = -3


_TORCH_POOLS: dict[type[nn.Module], tuple[Kind, int]] = {
    getattr(nn, f"{adaptive}{kind.title()}Pool{dims}d"): (kind, dims)
    for adaptive in ("", "Adaptive")
    for kind in ("max", "avg")
    for dims in (1, 2, 3)
}
# By name, so that timm need not be installed.
_TIMM_SAME_POOLS = ("MaxPool2dSame", "AvgPool2dSame")
_TIMM_GLOBAL_POOLS: dict[str, Kind] = {"FastAdaptiveAvgPool": "avg", "FastAdaptiveMaxPool": "max"}


def is_global_pool(module: nn.Module) -> bool:
    """Whether `module` is a max or average pool with a 1x1 output."""
    if _timm_name(module) in _TIMM_GLOBAL_POOLS:
        return True
    size = getattr(module, "output_size", None)
    sides = size if isinstance(size, tuple | list) else [size]
    return _torch_class(module) is not None and all(side == 1 for side in sides)


def is_window_pool(module: nn.Module) -> bool:
    """Whether `module` is a max or average pool with a sliding window."""
    return _torch_class(module) is not None and not hasattr(module, "output_size")


def is_strided_conv(module: nn.Module) -> bool:
    """Whether `module` is a 2d convolution that downsamples, other than a patch embedding."""
    if not isinstance(module, nn.Conv2d) or max(module.stride) == 1:
        return False
    return module.kernel_size != module.stride or max(module.stride) == 2


def describe_site(module: Any) -> Site:
    """The site of a module that passes one of the tests above, or the reason why it has none."""
    timm_name = _timm_name(module)
    if timm_name in _TIMM_GLOBAL_POOLS:
        last = tuple(module.dim) == (1, 2)
        wrap = partial(Reshaped, dims=2, channels_last=last, keepdim=not module.flatten)
        return Site(_TIMM_GLOBAL_POOLS[timm_name], None, wrap, channel_axis=-1 if last else -3)

    base = _torch_class(module) or nn.Conv2d
    known = timm_name in _TIMM_SAME_POOLS or type(module) is GlobalMaxPool2d
    if type(module).forward is not base.forward and not known:
        raise InputError(f"{type(module).__name__} has a forward method of its own")
    if base is nn.Conv2d:
        return _convolution_site(module)
    if getattr(module, "return_indices", False):
        raise InputError("it has return_indices=True, and other methods have no indices")
    if getattr(module, "divisor_override", None) is not None:
        raise InputError("it has a divisor_override, so it is not an average")

    kind, dims = _TORCH_POOLS[base]
    if is_global_pool(module):
        site = Site(kind, None, channel_axis=-dims - 1)
        return site if dims == 2 else replace(site, wrap=partial(Reshaped, dims=dims))

    dilation = getattr(module, "dilation", 1)
    window = make_window(
        dims, module.kernel_size, module.stride, module.padding, dilation, module.ceil_mode
    )
    site = Site(kind, window, channel_axis=-dims - 1)
    if timm_name in _TIMM_SAME_POOLS:
        if window.dilation != (1, 1):
            raise InputError('it combines "same" padding with dilation')
        zeros = kind == "avg" and _counts_same_padding(module, window)
        return replace(site, wrap=partial(SamePadded, window=window, zeros=zeros))
    if kind == "avg" and module.count_include_pad and any(window.padding):
        unpadded = window._replace(padding=(0,) * dims)
        return replace(site, window=unpadded, wrap=partial(ZeroPadded, window=window))
    return site


def _convolution_site(conv: nn.Conv2d) -> Site:
    if nn.utils.parametrize.is_parametrized(conv):
        raise InputError("its weight is parametrized")
    # A stride keeps ceil(length / stride) of the dense outputs.
    window = make_window(2, conv.stride, ceil_mode=True)
    channels = conv.in_channels if pools_first(conv) else conv.out_channels
    return Site("max", window, partial(PooledConv2d.around, conv=conv), channels)


def _counts_same_padding(pool: nn.Module, window: Window) -> bool:
    # Asked of the layer itself, because only recent timm honours count_include_pad here.
    ones = torch.ones(1, 1, 1, 1, device="cpu")
    return window.cells > 1 and pool.forward(ones).item() < 0.75


def _torch_class(module: nn.Module) -> type[nn.Module] | None:
    return next((base for base in type(module).__mro__ if base in _TORCH_POOLS), None)


def _timm_name(module: nn.Module) -> str | None:
    return type(module).__name__ if type(module).__module__.startswith("timm.") else None
