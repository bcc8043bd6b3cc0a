"""Calls of a fused back end: dense tensors, the table of stretched weights, fresh results."""

import functools
import importlib
import importlib.util
import os
import subprocess
import warnings
from typing import cast

import torch
from torch import Tensor

from rankpool.errors import InputError
from rankpool.ops.geometry import Window, is_channels_last
from rankpool.ops.problem import Backend, Layout, describe
from rankpool.ops.table import Stretcher

_OLDEST_TRITON_GPU = 8  # the major compute capability that Triton supports


def default_backend(device: torch.device | str) -> str:
    """The name of the fastest back end that works for tensors on this device."""
    device = torch.device(device)
    if device.type == "cuda":
        return "triton" if _triton_works(device.index) else "reference"
    return "numba" if device.type == "cpu" else "reference"


def _triton_works(index: int | None) -> bool:
    return _triton_fault(index) is None


# What `torch.compiler.assume_constant_result` does, without its second of imports.
_triton_works._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _triton_fault(index: int | None) -> str | None:
    try:
        from triton.runtime import driver

        if not torch.cuda.is_available():  # fake tensors, for a graph that will run elsewhere
            return None
        if (capability := torch.cuda.get_device_capability(index)) < (_OLDEST_TRITON_GPU, 0):
            raise RuntimeError("it does not support compute capability {}.{}".format(*capability))
        driver.active.get_current_target()  # builds a module, with a C compiler and Python.h
    except Exception as error:  # of the import, the compiler, the linker or the cache folder
        fault = str(error).partition("\n")[0].rstrip(".")
        if isinstance(error, subprocess.CalledProcessError):
            fault = "its launcher does not build, as happens without Python's headers (Python.h)"
        # One text from one line, so Python shows it once.
        warnings.warn(f"Rank pooling on this GPU is slow, without Triton: {fault}.", stacklevel=1)
        return fault
    return None


def _load_backend(name: str | None, device: torch.device) -> Backend:
    name = name or default_backend(device)
    if name == "triton" and not importlib.util.find_spec("triton"):
        raise InputError('The "triton" back end needs the triton package, which is not installed.')
    is_interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if name != {"cpu": "numba", "cuda": "triton"}.get(device.type) and not is_interpreted:
        raise InputError(
            f'The "{name}" back end has no kernels for tensors on {device}: "numba" needs the CPU, '
            'and "triton" a CUDA device.'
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
        self.table = self.stretcher.table
        self._kernels = _load_backend(backend, x.device)

    def forward(self, x: Tensor, order: Tensor | None, table: Tensor) -> Tensor:
        problem = self.problem
        out = x.new_empty_strided(*problem.output_layout)
        if problem.batch:
            x = _dense(x, problem.input_layout)
            order = None if order is None else _dense(order, problem.input_layout)
            self._kernels.forward(problem, x, order, table, out)
        return out

    def backward(
        self, grad_out: Tensor, x: Tensor, order: Tensor | None, table: Tensor
    ) -> tuple[Tensor, Tensor]:
        problem = self.problem
        grad_x = x.new_empty_strided(*problem.input_layout)
        if not problem.batch:
            return grad_x, self.stretcher.gradient(torch.zeros_like(table))
        x, grad_out = _dense(x, problem.input_layout), _dense(grad_out, problem.output_layout)
        order = None if order is None else _dense(order, problem.input_layout)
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
