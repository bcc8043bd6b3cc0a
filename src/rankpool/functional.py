"""Rank pooling as functions: sort each window, largest first, and sum it with given weights."""

import functools
from typing import Any

import torch
from torch import Tensor

from rankpool.errors import InputError
from rankpool.ops import rank_pool
from rankpool.ops.geometry import Size, check_input, make_window, whole_map

__all__ = ["global_rank_pool2d", "rank_pool1d", "rank_pool2d", "rank_pool3d"]

_SIMPLE_TYPES = {int, bool, type(None)}


def rank_pool1d(
    x: Tensor,
    weights: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Rank pooling of (N, C, L) or (C, L). See `rank_pool2d`."""
    return _pool(x, weights, backend, 1, kernel_size, stride, padding, dilation, ceil_mode)


def rank_pool2d(
    x: Tensor,
    weights: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Sort each window's n values, largest first, and return sum_r weights[r] * sorted[r].

    The windows and the output shape are those of `F.max_pool2d`. Of equal values, the earlier in
    row-major order takes the better rank. Padding is never a value: a window with fewer real cells
    uses the weights stretched to that many ranks. A NaN in a window gives NaN, and a weight of
    exactly 0 ignores an infinite value.

    Args:
        x: (N, C, H, W) or (C, H, W) in float32, float64, bfloat16 or float16. The result has its
            dtype and memory format.
        weights: Any real numbers, (n,) or (C, n). (1, 0, ..., 0) is max pooling, and 1/n
            throughout is average pooling.
        backend: "numba" (CPU), "triton" (CUDA) or "reference" (any device). The default is the
            fastest for the device of x.
    """
    return _pool(x, weights, backend, 2, kernel_size, stride, padding, dilation, ceil_mode)


def rank_pool3d(
    x: Tensor,
    weights: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Rank pooling of (N, C, D, H, W) or (C, D, H, W). See `rank_pool2d`."""
    return _pool(x, weights, backend, 3, kernel_size, stride, padding, dilation, ceil_mode)


def global_rank_pool2d(x: Tensor, weights: Tensor, backend: str | None = None) -> Tensor:
    """Rank pooling of each whole map: (N, C, H, W) to (N, C, 1, 1), or (C, H, W) to (C, 1, 1).

    The weights, (m,) or (C, m) for any m, are stretched to the map's H * W ranks.
    """
    if isinstance(x, torch.fx.Proxy):
        return x.tracer.create_proxy("call_function", global_rank_pool2d, (x, weights, backend), {})
    check_input(x, 2)
    return rank_pool(x, weights, whole_map(x.shape[-2:]), backend)


_remembered_window = functools.lru_cache(maxsize=256, typed=True)(make_window)


def _pool(x: Tensor, weights: Tensor, backend: str | None, *geometry: Any) -> Tensor:
    is_simple = not torch.compiler.is_compiling() and set(map(type, geometry)) <= _SIMPLE_TYPES
    window = _remembered_window(*geometry) if is_simple else make_window(*geometry)
    if isinstance(weights, Tensor) and weights.dim() and weights.shape[-1] != window.cells:
        raise InputError(
            f"kernel_size {window.kernel_size} needs {window.cells} weights, one per rank, "
            f"got weights of shape {tuple(weights.shape)}."
        )
    return rank_pool(x, weights, window, backend)
