"""Calls of a fused back end: dense tensors, the table of stretched weights, fresh results."""

import importlib
import importlib.util
import os
import shutil
from typing import cast

import torch
from torch import Tensor

from rankpool.errors import InputError
from rankpool.ops.geometry import Window, is_channels_last
from rankpool.ops.problem import Backend, Layout, describe
from rankpool.ops.table import Stretcher

# Triton builds its launchers with a C compiler, which torch's "runtime" images lack.
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_HAS_COMPILER = "CC" in os.environ or any(map(shutil.which, ("gcc", "clang")))
_OLDEST_TRITON_GPU = 7  # major compute capability


def default_backend(device: torch.device | str) -> str:
    """The name of the fastest back end for tensors on this device."""
    device = torch.device(device)
    if device.type == "cpu":
        return "numba"
    if device.type != "cuda" or not (_HAS_TRITON and _HAS_COMPILER):
        return "reference"
    is_old = (
        torch.cuda.is_available()
        and torch.cuda.get_device_properties(device).major < _OLDEST_TRITON_GPU
    )
    return "reference" if is_old else "triton"


def _load_backend(name: str | None, device: torch.device) -> Backend:
    name = name or default_backend(device)
    if name == "triton" and not _HAS_TRITON:
        raise InputError('The "triton" back end needs the triton package, which is not installed.')
    is_interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if name == "reference" or (name != default_backend(device) and not is_interpreted):
        raise InputError(
            f'The "{name}" back end has no kernels for tensors on {device}: "numba" needs the CPU, '
            'and "triton" a CUDA device of compute capability 7 or more and a C compiler.'
        )
    return cast(Backend, importlib.import_module(f"rankpool.ops.{name}"))


class Fused:
    """Both directions of a back end, for tensors shaped like these. Build it once and reuse it."""

    def __init__(self, x: Tensor, weights: Tensor, window: Window, backend: str | None):
        batch, channels, *size = x.shape
        sets = channels if weights.dim() == 2 else 1
        last = is_channels_last(x)
        self.problem = describe(batch, channels, tuple(size), window, last, x.dtype, x.device, sets)
        self.backend = backend
        self.stretcher = Stretcher(weights, self.problem.counts, window.cells)
        self._kernels = _load_backend(backend, x.device)

    def forward(self, x: Tensor, order: Tensor | None, weights: Tensor) -> Tensor:
        problem = self.problem
        out = x.new_empty_strided(*problem.output_layout)
        if problem.batch:
            x = _dense(x, problem.input_layout)
            order = None if order is None else _dense(order, problem.input_layout)
            self._kernels.forward(problem, x, order, self.stretcher.table(weights), out)
        return out

    def backward(
        self, grad_out: Tensor, x: Tensor, order: Tensor | None, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        problem = self.problem
        grad_x = x.new_empty_strided(*problem.input_layout)
        if not problem.batch:
            return grad_x, weights.new_zeros(weights.shape)
        x, grad_out = _dense(x, problem.input_layout), _dense(grad_out, problem.output_layout)
        order = None if order is None else _dense(order, problem.input_layout)
        table = self.stretcher.table(weights)
        grad_table = torch.empty_like(table)
        self._kernels.backward(problem, x, order, table, grad_out, grad_x, grad_table)
        return grad_x, self.stretcher.gradient(grad_table)


def _dense(x: Tensor, layout: Layout) -> Tensor:
    shape, strides = layout
    # The stride of an axis of length 1 means nothing.
    fits = x.stride() == strides or all(
        length == 1 or actual == wanted
        for length, actual, wanted in zip(shape, x.stride(), strides, strict=True)
    )
    return x if fits and not x.is_neg() else x.new_empty_strided(shape, strides).copy_(x)
