"""What the pooling layers have in common."""

from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from rankpool.errors import InputError
from rankpool.ops.geometry import Size, make_window
from rankpool.pooling.checks import check_choice, check_count

Sharing = Literal["layer", "channel"]


class Pool(nn.Module):
    """The base of this package's layers.

    Attributes:
        capturable: Whether a training step through the layer can be replayed as a CUDA graph.
        trains_with_network: Whether `parameter_groups` treats the parameters as ordinary ones.
    """

    capturable: ClassVar[bool] = True
    trains_with_network: ClassVar[bool] = False


class WindowPool(Pool):
    """A layer with the windows, and so the output shape, of torch's max pooling."""

    dims: ClassVar[int] = 2

    def __init__(
        self,
        kernel_size: Size = 2,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.window = make_window(self.dims, kernel_size, stride, padding, dilation, ceil_mode)

    @property
    def kernel_size(self) -> tuple[int, ...]:
        return self.window.kernel_size

    @property
    def stride(self) -> tuple[int, ...]:
        return self.window.stride

    @property
    def padding(self) -> tuple[int, ...]:
        return self.window.padding

    @property
    def dilation(self) -> tuple[int, ...]:
        return self.window.dilation

    @property
    def ceil_mode(self) -> bool:
        return self.window.ceil_mode

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.window._asdict().items())


def at_least_float32(x: Tensor) -> Tensor:
    """`x`, widened if it is in half precision."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def parameter_shape(sharing: Sharing, channels: int | None) -> tuple[int, ...]:
    """The leading shape of a parameter that is held once per layer, or once per channel."""
    check_choice("sharing", sharing, ("layer", "channel"))
    return (check_count("channels", channels),) if sharing == "channel" else ()


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """A scalar, or one value per channel, shaped and typed to broadcast over the maps `x`."""
    if values.ndim and len(values) != x.shape[-3]:
        raise InputError(f"The layer has {len(values)} channels, but the input has {x.shape[-3]}.")
    return values.to(x.dtype).reshape(-1, 1, 1)
