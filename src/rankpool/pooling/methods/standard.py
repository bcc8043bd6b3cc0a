"""The downsamplers that networks usually have."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from rankpool.checks import check_count, check_flag
from rankpool.errors import InputError
from rankpool.ops.geometry import Size, check_input, make_window
from rankpool.pooling.base import WindowPool
from rankpool.pooling.leaf import Leaf
from rankpool.pooling.registry import register_pool


@register_pool("max", source="torch.nn.MaxPool2d")
def max_pool(**window: Any) -> nn.Module:
    """The largest value."""
    return nn.MaxPool2d(**window)


@register_pool("avg", source="torch.nn.AvgPool2d")
def avg_pool(kernel_size: Size, stride: Size, padding: Size, ceil_mode: bool) -> nn.Module:
    """The mean, not counting padding."""
    window: Any = make_window(2, kernel_size, stride, padding)
    return nn.AvgPool2d(
        window.kernel_size, window.stride, window.padding, ceil_mode, count_include_pad=False
    )


@register_pool("global_avg", source="torch.nn.AdaptiveAvgPool2d", is_global=True)
def global_avg_pool() -> nn.Module:
    """The mean of the whole map."""
    return nn.AdaptiveAvgPool2d(1)


@register_pool("global_max", source="torch.nn.AdaptiveMaxPool2d", is_global=True)
class GlobalMaxPool2d(Leaf, nn.AdaptiveMaxPool2d):
    """The largest value of the whole map."""

    def __init__(self) -> None:
        super().__init__(1)

    def forward(self, x: Tensor) -> Tensor:
        # torch's deterministic mode refuses the adaptive pool's backward pass on CUDA.
        check_input(x, 2)
        return x.flatten(-2).max(-1).values[..., None, None]


@register_pool("strided", source="torch.nn.Conv2d")
class StridedConv2d(WindowPool):
    """A strided convolution: 3x3 in place of a 2x2 window.

    An even side of the window grows by one cell at its start, so that the kernel has a centre.
    """

    trains_with_network = True

    def __init__(
        self,
        kernel_size: Size = 2,
        *,
        channels: int,
        depthwise: bool = False,
        bias: bool = True,
        **window: Any,
    ) -> None:
        super().__init__(kernel_size, **window)
        channels = check_count("channels", channels)
        height, width = (side | 1 for side in self.kernel_size)
        top, left = (
            pad + (1 - side % 2) * gap
            for side, pad, gap in zip(self.kernel_size, self.padding, self.dilation, strict=True)
        )
        stride: Any = self.stride
        dilation: Any = self.dilation
        self.conv = nn.Conv2d(
            channels,
            channels,
            (height, width),
            stride,
            (top, left),
            dilation,
            groups=channels if check_flag("depthwise", depthwise) else 1,
            bias=check_flag("bias", bias),
        )

    def forward(self, x: Tensor) -> Tensor:
        check_input(x, 2)
        rows, columns = self.window.output_size(x.shape[-2:])
        if self.ceil_mode:
            x = F.pad(x, (0, self.stride[1] - 1, 0, self.stride[0] - 1))
        y = self.conv(x)
        return y if y.shape[-2:] == (rows, columns) else y[..., :rows, :columns].clone()

    def learned_values(self) -> dict[str, Tensor]:
        return {}


@register_pool("subsample", source="Zhao and He")
class Subsample2d(WindowPool):
    """The first value: what a stride keeps."""

    def __init__(self, kernel_size: Size = 2, **window: Any) -> None:
        super().__init__(kernel_size, **window)
        if any(self.padding) and self.dilation != (1, 1):
            raise InputError("The pooling method 'subsample' cannot do padding with dilation.")

    def forward(self, x: Tensor) -> Tensor:
        check_input(x, 2)
        rows, columns = self.window.output_size(x.shape[-2:])
        if any(self.padding):  # a window that starts in the padding takes its first real cell
            x = F.pad(x, (self.padding[1], 0, self.padding[0], 0), mode="replicate")
        return x[..., :: self.stride[0], :: self.stride[1]][..., :rows, :columns].clone()
