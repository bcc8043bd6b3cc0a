"""The sum of a window under softmax weights: the arithmetic of y = sum F(x) x / sum F(x)."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankpool.pooling.cells import Cells, Index, run


class SoftmaxSum(NamedTuple):
    """The result for each window, with log sum F = shift + log(scale)."""

    value: Tensor
    scale: Tensor
    shift: Tensor

    def log_mean(self, cells: Cells) -> Tensor:
        """The logarithm of the mean of F."""
        return self.shift + (self.scale / cells.count).log()


def softmax_sum_of_maps(cells: Cells, x: Tensor, logits: Tensor) -> SoftmaxSum:
    """Pool the map `x` with a map of finite log F. Memory does not grow with the window."""
    return SoftmaxSum(*run(_OfMaps, cells.indices, cells.pad(x), cells.pad(logits, -math.inf)))


def softmax_sum_of_cells(
    cells: Cells, values: Sequence[Tensor], logits: Sequence[Tensor]
) -> SoftmaxSum:
    """Pool split cells, for an F that depends on the window as well as on the value."""
    return SoftmaxSum(*run(_OfCells, *values, *cells.mask(logits, -math.inf)))


def _forward(values: Sequence[Tensor], logits: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    # Each window's own largest logit comes off, so exp cannot overflow and the scale is at least 1.
    shift = reduce(torch.maximum, [logit.detach() for logit in logits]).clone()
    weighted, scale = torch.zeros_like(shift), torch.zeros_like(shift)
    for value, logit in zip(values, logits, strict=True):
        weight = (logit - shift).exp_()
        weighted.addcmul_(weight, value)
        scale.add_(weight)
    return weighted / scale, scale, shift


def _backward(
    values: Sequence[Tensor],
    logits: Sequence[Tensor],
    result: SoftmaxSum,
    grads: SoftmaxSum,
    needs_logits: bool,
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The gradients of each cell's value and logit. Weights are recomputed, not kept."""
    share = grads.value / result.scale
    for value, logit in zip(values, logits, strict=True):
        weight = (logit - result.shift).exp_()
        grad_logit = None
        if needs_logits:
            grad_logit = torch.addcmul(grads.scale, share, value - result.value).mul_(weight)
        yield weight * share, grad_logit


class _OfMaps(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(indices: list[Index], x: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
        return _forward([x[index] for index in indices], [logits[index] for index in indices])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.indices = inputs[0]
        ctx.mark_non_differentiable(output[2])
        ctx.save_for_backward(*inputs[1:], *output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, logits, *result = ctx.saved_tensors
        needs_logits = ctx.needs_input_grad[2]
        maps = torch.zeros_like(x), torch.zeros_like(logits) if needs_logits else None
        value_cells, logit_cells = ([whole[i] for i in ctx.indices] for whole in (x, logits))
        per_cell = _backward(
            value_cells, logit_cells, SoftmaxSum(*result), SoftmaxSum(*grads), needs_logits
        )
        for index, pair in zip(ctx.indices, per_cell, strict=True):
            for whole, grad in zip(maps, pair, strict=True):
                if whole is not None and grad is not None:
                    whole[index].add_(grad)
        return None, *maps


class _OfCells(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*cells: Tensor) -> tuple[Tensor, ...]:
        return _forward(*_halves(cells))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(output[2])
        ctx.save_for_backward(*inputs, *output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        *cells, value, scale, shift = ctx.saved_tensors
        result = SoftmaxSum(value, scale, shift)
        pairs = list(_backward(*_halves(cells), result, SoftmaxSum(*grads), needs_logits=True))
        return *(pair[0] for pair in pairs), *(pair[1] for pair in pairs)


def _halves(cells: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return cells[: len(cells) // 2], cells[len(cells) // 2 :]
