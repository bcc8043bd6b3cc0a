"""One call of a fused back end: dense tensors, the table of stretched weights, fresh results."""

import functools
import importlib
import importlib.util
import os
from typing import cast

import torch
from torch import Tensor

from rankpool.errors import InputError
from rankpool.ops.geometry import Window, is_channels_last
from rankpool.ops.problem import Backend, Layout, Problem, describe
from rankpool.ops.stretch import stretch

MOST_MATRIX_ENTRIES = 1 << 14
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def default_backend(device: torch.device | str) -> str:
    """The name of the fastest back end for tensors on this device."""
    kind = torch.device(device).type
    if kind == "cpu":
        return "numba"
    return "triton" if kind == "cuda" and _HAS_TRITON else "reference"


@functools.cache
def load_backend(name: str | None, device: torch.device) -> Backend:
    """The kernels of this name, or the default ones, if they can run on the device."""
    name = name or default_backend(device)
    if name == "triton" and not _HAS_TRITON:
        raise InputError('The "triton" back end needs the triton package, which is not installed.')
    interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if name == "reference" or (name != default_backend(device) and not interpreted):
        raise InputError(f'The "{name}" back end has no kernels for tensors on {device}.')
    return cast(Backend, importlib.import_module(f"rankpool.ops.{name}"))


def problem_of(x: Tensor, weights: Tensor, window: Window) -> Problem:
    batch, channels, *size = x.shape
    sets = channels if weights.dim() == 2 else 1
    last = is_channels_last(x)
    return describe(batch, channels, tuple(size), window, last, x.dtype, x.device, sets)


def forward(
    backend: Backend, problem: Problem, x: Tensor, order: Tensor | None, weights: Tensor
) -> Tensor:
    out = x.new_empty_strided(*problem.output_layout)
    if problem.batch:
        x = _dense(x, problem.input_layout)
        order = None if order is None else _dense(order, problem.input_layout)
        backend.forward(problem, x, order, _table(weights, problem), out)
    return out


def backward(
    backend: Backend,
    problem: Problem,
    grad_out: Tensor,
    x: Tensor,
    order: Tensor | None,
    weights: Tensor,
) -> tuple[Tensor, Tensor]:
    grad_x = x.new_empty_strided(*problem.input_layout)
    if not problem.batch:
        return grad_x, weights.new_zeros(weights.shape)
    x, grad_out = _dense(x, problem.input_layout), _dense(grad_out, problem.output_layout)
    order = None if order is None else _dense(order, problem.input_layout)
    table = _table(weights, problem)
    grad_table = torch.empty_like(table)
    backend.backward(problem, x, order, table, grad_out, grad_x, grad_table)
    return grad_x, _gradient_of_weights(grad_table, weights, problem)


def _dense(x: Tensor, layout: Layout) -> Tensor:
    shape, strides = layout
    # The stride of an axis of length 1 means nothing.
    if x.stride() == strides or all(
        length == 1 or actual == wanted
        for length, actual, wanted in zip(shape, x.stride(), strides, strict=True)
    ):
        return x.resolve_neg()
    return x.new_empty_strided(*layout).copy_(x)


def _table(weights: Tensor, problem: Problem) -> Tensor:
    """The weights stretched to each of the problem's counts."""
    m, n = weights.shape[-1], problem.window.cells
    if m == n and problem.counts == (n,):
        return weights.contiguous().resolve_neg()
    if m * n * len(problem.counts) > MOST_MATRIX_ENTRIES:
        return torch.cat([_stretch_to(weights, count, n) for count in problem.counts], -1)
    # Not a matrix product, which autocast or TF32 would round.
    return (weights.unsqueeze(-1) * _matrix(weights, problem)).sum(-2).contiguous()


def _gradient_of_weights(grad_table: Tensor, weights: Tensor, problem: Problem) -> Tensor:
    m, n = weights.shape[-1], problem.window.cells
    if m == n and problem.counts == (n,):
        return grad_table
    if m * n * len(problem.counts) <= MOST_MATRIX_ENTRIES:
        return (grad_table.unsqueeze(-2) * _matrix(weights, problem)).sum(-1)
    # The transpose of stretching m weights to v ranks is stretching v to m, times m / v.
    grad = weights.new_zeros(weights.shape)
    for row, count in zip(grad_table.split(n, -1), problem.counts, strict=True):
        if count:
            grad.add_(_stretch_to(row[..., :count], m, m), alpha=m / count)
    return grad


def _stretch_to(weights: Tensor, count: int, width: int) -> Tensor:
    return stretch(weights, torch.full((), count, device=weights.device), width)


def _matrix(weights: Tensor, problem: Problem) -> Tensor:
    # It is kept on the host: a CUDA graph must not own, or outlive, a cached tensor of the device.
    m, n = weights.shape[-1], problem.window.cells
    matrix = _host_matrix(m, problem.counts, n, weights.dtype, weights.is_cuda)
    return matrix.to(weights.device, non_blocking=True)


@functools.cache
def _host_matrix(m: int, counts: tuple[int, ...], n: int, dtype: torch.dtype, pin: bool) -> Tensor:
    """Stretching as a linear map, (m, len(counts) * n)."""
    identity = torch.eye(m, dtype=dtype, device="cpu")
    matrix = stretch(identity, torch.tensor(counts, device="cpu"), n).flatten(1)
    return matrix.pin_memory() if pin else matrix
