"""Computing on windows a cell at a time.

"Cell i" is the i-th value of every window at once: a strided view of the map with the output's
shape. Arithmetic on n such tensors is several times faster than reducing an unfolded map over a
short last axis, and needs no such copy.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rankpool.ops.geometry import Window, real_mask

Index = tuple[Any, slice, slice]


class Cells:
    """The cells of the windows over maps of the size of `x`, in row-major order."""

    def __init__(self, x: Tensor, window: Window) -> None:
        size = x.shape[-2:]
        self.widths = [max(width, 0) for width in window.pad_widths(size)]
        self.is_padded = any(width > 0 for width in self.widths)
        self.real = real_mask(x, window).unbind(-1) if self.is_padded else None
        self.count: Any = window.cells if self.real is None else total(r.int() for r in self.real)
        rows, columns = [
            [slice(i * gap, i * gap + (count - 1) * step + 1, step) for i in range(side)]
            for side, step, gap, count in zip(
                window.kernel_size,
                window.stride,
                window.dilation,
                window.output_size(size),
                strict=True,
            )
        ]
        self.indices: list[Index] = [(..., row, column) for row in rows for column in columns]

    def pad(self, x: Tensor, fill: float = 0.0) -> Tensor:
        """The map that `indices` apply to."""
        return F.pad(x, self.widths, value=fill) if self.is_padded else x

    def split(self, x: Tensor) -> Sequence[Tensor]:
        """A dense copy of each cell, with zeros for padding."""
        return run(_Split, self.indices, self.pad(x))

    def mask(self, cells: Sequence[Tensor], fill: float) -> Sequence[Tensor]:
        """The cells, with `fill` where they lie in the padding."""
        if self.real is None:
            return cells
        return [cell.masked_fill(~real, fill) for cell, real in zip(cells, self.real, strict=True)]

    def mean(self, cells: Sequence[Tensor]) -> Tensor:
        """Each window's mean over its real cells."""
        return total(self.mask(cells, 0.0)) / self.count


def total(terms: Iterable[Tensor]) -> Tensor:
    """`sum`, without its pass that adds the first term to 0."""
    return reduce(torch.add, terms)


def run(function: Any, *arguments: Any) -> Any:
    """Apply an autograd function whose `forward` is itself differentiable.

    A compiler fuses and differentiates that formula better than our eager backward pass, and
    TorchScript can record nothing else.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return function.forward(*arguments)
    return function.apply(*arguments)


class _Split(torch.autograd.Function):
    """Autograd's own slicing would fill one whole map of zeros for each cell's gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(indices: list[Index], x: Tensor) -> tuple[Tensor, ...]:
        return tuple(x[index].clone() for index in indices)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.indices = inputs[0]
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *grad_cells: Tensor) -> tuple[None, Tensor]:
        grad = torch.zeros_like(ctx.saved_tensors[0])
        for index, grad_cell in zip(ctx.indices, grad_cells, strict=True):
            grad[index].add_(grad_cell)
        return None, grad
