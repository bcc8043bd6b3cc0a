"""The sum of a window under softmax weights: the arithmetic of y = sum F(x) x / sum F(x)."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankpool.pooling.methods.cells import Cells, Index, run

Gradients = Sequence[Tensor | None]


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


def _weight(logit: Tensor, shift: Tensor) -> Tensor:
    return (logit - shift).mul_(math.log2(math.e)).exp2_()  # half of exp's time on an AMD CPU


def _forward(values: Sequence[Tensor], logits: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    # Each window's own largest logit comes off, so exp cannot overflow and the scale is at least 1.
    shift = reduce(torch.maximum, [logit.detach() for logit in logits]).clone()
    weighted, scale = torch.zeros_like(shift), torch.zeros_like(shift)
    for value, logit in zip(values, logits, strict=True):
        weight = _weight(logit, shift)
        weighted.addcmul_(weight, value)
        scale.add_(weight)
    return weighted / scale, scale, shift


def _backward(
    values: Sequence[Tensor], logits: Sequence[Tensor], result: SoftmaxSum, grads: Gradients
) -> Iterator[tuple[Tensor, Tensor]]:
    """The gradients of each cell's value and logit. Weights are recomputed, not kept."""
    grad_value, grad_scale, _ = grads
    share = torch.zeros_like(result.scale) if grad_value is None else grad_value / result.scale
    for value, logit in zip(values, logits, strict=True):
        weight = _weight(logit, result.shift)
        direct = weight * share
        through_logit = (value - result.value).mul_(direct)
        if grad_scale is not None:
            through_logit.addcmul_(weight, grad_scale)
        yield direct, through_logit


def _save(ctx: Any, tensors: Sequence[Tensor], output: Sequence[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(SoftmaxSum(*output).shift)
    ctx.save_for_backward(*tensors, *output)


class _OfMaps(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(indices: list[Index], x: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
        return _forward([x[index] for index in indices], [logits[index] for index in indices])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.indices = inputs[0]
        _save(ctx, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        *maps, value, scale, shift = ctx.saved_tensors
        values, logits = ([whole[index] for index in ctx.indices] for whole in maps)
        pairs = _backward(values, logits, SoftmaxSum(value, scale, shift), grads)
        sums = {i: torch.zeros_like(maps[i]) for i in (0, 1) if ctx.needs_input_grad[i + 1]}
        for index, pair in zip(ctx.indices, pairs, strict=True):
            for i, whole in sums.items():
                whole[index].add_(pair[i])
        return None, sums.get(0), sums.get(1)


class _OfCells(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*cells: Tensor) -> tuple[Tensor, ...]:
        return _forward(*_halves(cells))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
        _save(ctx, inputs, output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, ...]:
        *cells, value, scale, shift = ctx.saved_tensors
        pairs = list(_backward(*_halves(cells), SoftmaxSum(value, scale, shift), grads))
        return *(pair[0] for pair in pairs), *(pair[1] for pair in pairs)


def _halves(cells: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return cells[: len(cells) // 2], cells[len(cells) // 2 :]
