"""What the pooling layers have in common."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rankpool.checks import check_choice, check_count, check_flag
from rankpool.errors import InputError
from rankpool.ops.geometry import Size, check_input, dense, is_channels_last, make_window
from rankpool.pooling.leaf import Leaf
from rankpool.pooling.scalars import reshape_scalars

Sharing = Literal["layer", "channel"]


class Pool(Leaf):
    """The base of this package's layers. They read no values on the host, to suit CUDA graphs.

    Attributes:
        trains_with_network: Whether `parameter_groups` treats the parameters as ordinary ones.
    """

    trains_with_network: ClassVar[bool] = False

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        reshape_scalars(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)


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


class Pool2d(WindowPool):
    """A 2d layer whose `pool` method need handle only a batch in float32 or wider.

    The result gets the input's dtype and memory format.
    """

    def pool(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        check_input(x, 2)
        if not x.is_floating_point():
            raise InputError(f"{type(self).__name__} takes floating-point input, not {x.dtype}.")
        if x.ndim == 3:
            return self.forward(x.unsqueeze(0)).squeeze(0)
        # A copy, because backward may need the result and the next layer may work in place.
        y = self.pool(at_least_float32(x)).to(x.dtype, copy=True)
        return dense(y, is_channels_last(x))

    def draw_per_window(self, x: Tensor) -> Tensor:
        """Uniform draws from [0, 1), with the output's shape and the memory format of `x`."""
        shape = (*x.shape[:2], *self.window.output_size(x.shape[2:]))
        layout = torch.channels_last if is_channels_last(x) else torch.contiguous_format
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout).uniform_()

    def refuse_dilation(self, name: str) -> None:
        if self.dilation != (1, 1):
            raise InputError(f"The pooling method {name!r} cannot do dilation={self.dilation}.")


def map_size(what: str, size: Size) -> tuple[int, ...]:
    """An option that gives a map's side, or its height and width, as the latter."""
    try:
        return make_window(2, size).kernel_size
    except InputError:
        raise InputError(f"{what} must be one or two positive integers, not {size!r}.") from None


def at_least_float32(x: Tensor) -> Tensor:
    """`x`, widened if it is in half precision."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """For a depthwise convolution, which half precision hardly speeds up but may overflow."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def correlate(
    x: Tensor, kernel: Tensor, stride: tuple[int, ...], dilation: tuple[int, ...] = (1, 1)
) -> Tensor:
    """Slide one 2d kernel over each channel of a batch, without padding."""
    channels, channels_last = x.shape[1], is_channels_last(x)
    if x.device.type == "cpu":
        x = dense(x, channels_last=True)  # otherwise 6 times slower with few channels
    with without_autocast(x):
        weight = kernel.to(x.dtype).expand(channels, 1, -1, -1)
        return dense(F.conv2d(x, weight, None, stride, 0, dilation, channels), channels_last)


def parameter_shape(sharing: Sharing, channels: int | None) -> tuple[int, ...]:
    """The leading shape of a parameter that is held once per layer, or once per channel."""
    check_choice("sharing", sharing, ("layer", "channel"))
    return (check_count("channels", channels),) if sharing == "channel" else ()


def channel_parameter(
    start: float, sharing: Sharing, channels: int | None, frozen: bool = False
) -> nn.Parameter:
    """One number for the layer, in the shape (1,) because FSDP2 refuses scalars, or per channel."""
    values = torch.full(parameter_shape(sharing, channels) or (1,), start)
    return nn.Parameter(values, requires_grad=not check_flag("frozen", frozen))


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """One value, or one per channel, shaped and typed to broadcast over the maps `x`."""
    if values.numel() not in (1, x.shape[-3]):
        raise InputError(f"The layer has {len(values)} channels, but the input has {x.shape[-3]}.")
    return values.to(x.dtype).reshape(-1, 1, 1)
