"""What a fused back end is told about a call, and what it has to provide."""

import functools
import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from rankpool.ops.geometry import Window

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides


@dataclass(frozen=True, eq=False)
class Problem:
    """Everything about a call but its data.

    `describe` hands out one object per distinct call, and it hashes by identity, so a back end can
    cheaply cache its launch plan on it.
    """

    batch: int
    channels: int
    size: tuple[int, ...]
    window: Window
    channels_last: bool
    dtype: torch.dtype
    device: torch.device
    weight_sets: int  # 1, or one per channel

    @functools.cached_property
    def output_size(self) -> tuple[int, ...]:
        return self.window.output_size(self.size)

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        """The numbers of real cells that the windows have, ascending: the rows of the table."""
        return self.window.cell_counts(self.size)

    @functools.cached_property
    def table_shape(self) -> tuple[int, int, int]:
        return self.weight_sets, len(self.counts), self.window.cells

    @functools.cached_property
    def input_layout(self) -> Layout:
        """The shape and strides of a dense input."""
        return layout(self.batch, self.channels, self.size, self.channels_last)

    @functools.cached_property
    def output_layout(self) -> Layout:
        """The shape and strides of the output."""
        return layout(self.batch, self.channels, self.output_size, self.channels_last)


describe = functools.lru_cache(maxsize=1024)(Problem)


def layout(batch: int, channels: int, size: tuple[int, ...], channels_last: bool) -> Layout:
    """The shape and strides of a dense batch."""
    area = math.prod(size)
    cell = channels if channels_last else 1
    spatial = [cell * math.prod(size[axis + 1 :]) for axis in range(len(size))]
    return (batch, channels, *size), (channels * area, 1 if channels_last else area, *spatial)


class Backend(Protocol):
    """A module of fused kernels.

    All tensors are dense, in the problem's memory format, and not empty. `table` is contiguous and
    holds `problem.table_shape` elements, whatever its own shape: entry [s, i, r] is the weight of
    rank r in set s for a window of `problem.counts[i]` real cells, and 0 past that count. It is
    float64 for float64 input and float32 otherwise.

    If `order` is given, its values decide the ranks in place of those of x. That closes the two
    functions under differentiation, so derivatives of every order use them.
    """

    def forward(
        self, problem: Problem, x: Tensor, order: Tensor | None, table: Tensor, out: Tensor
    ) -> None:
        """Fill `out`."""

    def backward(
        self,
        problem: Problem,
        x: Tensor,
        order: Tensor | None,
        table: Tensor,
        grad_out: Tensor,
        grad_x: Tensor,
        grad_table: Tensor,
    ) -> None:
        """Fill all of `grad_x` and `grad_table`, which arrive uninitialised."""
