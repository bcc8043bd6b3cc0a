"""Behaving as one of torch's own layers does under `torch.fx` and quantization."""

from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx import Proxy


class Leaf(nn.Module):
    """A module that `torch.fx` records as one call, and that takes quantized input.

    A trace cannot follow code that depends on the input's size, and would fix the training mode.
    The work is in `__call__`, so that it covers the `forward` of any subclass.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.qconfig = None  # the parts compute in floating point, so they must not be quantized

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("x")
        if isinstance(x, Proxy):
            # A module has no way to declare itself a leaf, and other people make the tracers.
            with mock.patch.object(x.tracer, "is_leaf_module", return_value=True, create=True):
                return super().__call__(*args, **kwargs)
        if args and isinstance(x, Tensor) and x.is_quantized:
            return _quantize_like(super().__call__(x.dequantize(), *args[1:], **kwargs), x)
        return super().__call__(*args, **kwargs)


def _quantize_like(y: Tensor, x: Tensor) -> Tensor:
    """On the scale of `x`, as torch's pools do, unless that would clip."""
    same = torch.quantize_per_tensor(y, x.q_scale(), x.q_zero_point(), x.dtype)
    if ((same.dequantize() - y).abs() <= x.q_scale()).all():
        return same
    return torch.quantize_per_tensor_dynamic(y, x.dtype, reduce_range=True)
