"""The CUDA back end, in Triton. See `rankpool.ops.problem.Backend` for its contract.

`unrolled` takes small windows, a thread to each. `bitonic` takes the rest, and spreads a window
over many threads. `oversize` takes the few windows that do not fit into one thread block.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from rankpool.ops.problem import Problem
from rankpool.ops.triton import bitonic, oversize, unrolled


def forward(problem: Problem, x: Tensor, order: Tensor | None, table: Tensor, out: Tensor) -> None:
    """Fill `out`."""
    # Triton launches on the current device, wherever its arguments are.
    with torch.cuda.device(x.get_device()):
        plan_forward(problem, order is not None)(x, order, table, out)


def backward(
    problem: Problem,
    x: Tensor,
    order: Tensor | None,
    table: Tensor,
    grad_out: Tensor,
    grad_x: Tensor,
    grad_table: Tensor,
) -> None:
    """Fill `grad_x` and `grad_table`."""
    with torch.cuda.device(x.get_device()):
        plan_backward(problem, order is not None)(x, order, table, grad_out, grad_x, grad_table)


@functools.lru_cache(maxsize=1024)
def plan_forward(problem: Problem, ordered: bool) -> Callable[..., None]:
    """Choose the forward kernel, and work out its arguments once."""
    if not ordered and unrolled.suits_forward(problem):
        return unrolled.plan_forward(problem)
    if bitonic.suits(problem):
        return bitonic.plan_forward(problem)
    return functools.partial(oversize.forward, problem)


@functools.lru_cache(maxsize=1024)
def plan_backward(problem: Problem, ordered: bool) -> Callable[..., None]:
    """Choose the backward kernel, and work out its arguments once."""
    if not ordered and unrolled.suits_backward(problem):
        return unrolled.plan_backward(problem)
    if bitonic.suits(problem):
        return bitonic.plan_backward(problem)
    return functools.partial(oversize.backward, problem)
