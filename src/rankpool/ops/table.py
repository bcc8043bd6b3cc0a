"""The table that the fused back ends read: the weights, stretched to each count of real cells."""

import functools
import math

import torch
from torch import Tensor

from rankpool.ops.stretch import stretch, sums_between

MOST_MATRIX_ENTRIES = 1 << 14
MOST_MATRIX_TERMS = 1 << 20  # over all channels' weights
MOST_PRODUCT_ENTRIES = 1 << 12  # above this, oneDNN may round a product to bfloat16


class Stretcher:
    """The linear map from weights like these to a table, and its transpose.

    A small map is kept as a matrix, which takes the fewest operations to apply.
    """

    def __init__(self, weights: Tensor, counts: tuple[int, ...], cells: int):
        self._ranks, self._cells = weights.shape[-1], cells
        self._is_identity = self._ranks == cells and counts == (cells,)
        entries = self._ranks * len(counts) * cells
        terms = weights.numel() * len(counts) * cells
        self._has_matrix = entries <= MOST_MATRIX_ENTRIES and terms <= MOST_MATRIX_TERMS
        # On other devices, autocast or TF32 would round a matrix product.
        self._multiplies = weights.is_cpu and weights.dim() == 1 and entries <= MOST_PRODUCT_ENTRIES
        if self._is_identity:
            return
        if self._has_matrix:
            self._constant = _matrix(self._ranks, counts, cells, weights.dtype, weights.is_cuda)
        else:
            self._constant = _counts(counts, weights.is_cuda)

    def keep_on(self, device: torch.device) -> None:
        """Save the copy to a CUDA device in each call.

        Only for plain eager calls: a CUDA graph's memory pool must not hold a cached tensor.
        """
        if not self._is_identity and not torch.cuda.is_current_stream_capturing():
            self._constant = _on_device(self._constant, device)

    def table(self, weights: Tensor) -> Tensor:
        if self._is_identity:
            return weights.contiguous().resolve_neg()
        if self._multiplies:
            return self._constant.mv(weights)
        constant = self._constant.to(weights.device, non_blocking=True)
        if self._has_matrix:
            return (weights.unsqueeze(-2) * constant).sum(-1).contiguous()
        return stretch(weights, constant, self._cells).flatten(-2).contiguous()

    def gradient(self, grad_table: Tensor) -> Tensor:
        """An entry that an infinite input has spoilt reaches only the weights that made it."""
        if self._is_identity:
            return grad_table
        if self._multiplies:
            gradient = self._constant.t().mv(grad_table)
            if math.isfinite(gradient[0].item()):  # any such entry would have spoilt them all
                return gradient
        constant = self._constant.to(grad_table.device, non_blocking=True)
        if self._has_matrix:
            return (
                (grad_table.unsqueeze(-1) * constant).where(constant != 0, 0).sum(-2).contiguous()
            )
        if grad_table.is_cpu and grad_table.sum().isfinite():
            return self._gather(grad_table, constant)
        # A running sum would carry them on to all later weights, so they are counted apart.
        parts = grad_table.nan_to_num(0, 0, 0), ~(grad_table < math.inf), ~(grad_table > -math.inf)
        finite, above, below = self._gather(torch.stack(parts), constant)
        return finite + above.where(above == 0, math.inf) - below.where(below == 0, math.inf)

    def _gather(self, grad_table: Tensor, counts: Tensor) -> Tensor:
        # The transpose of stretching m weights to v ranks is stretching v to m, times m / v.
        m, counts, device = self._ranks, counts.unsqueeze(-1), grad_table.device
        row_starts = torch.arange(len(counts), device=device).unsqueeze(-1) * (self._cells * m)
        edges = row_starts + torch.arange(m + 1, device=device) * counts
        rows = sums_between(grad_table, edges, counts.new_full((), m))
        return (rows * m / counts.clamp(min=1)).sum(-2).to(grad_table.dtype).contiguous()


# These caches never drop an entry, because a CUDA graph may point at it.
@functools.cache
def _counts(counts: tuple[int, ...], pin: bool) -> Tensor:
    return torch.tensor(counts, device="cpu", pin_memory=pin)


@functools.cache
def _matrix(m: int, counts: tuple[int, ...], cells: int, dtype: torch.dtype, pin: bool) -> Tensor:
    """(len(counts) * cells, m), on the host."""
    identity = torch.eye(m, dtype=dtype, device="cpu")
    matrix = stretch(identity, _counts(counts, False), cells).flatten(1).T.contiguous()
    return matrix.pin_memory() if pin else matrix


@functools.cache
def _on_device(constant: Tensor, device: torch.device) -> Tensor:
    return constant.to(device)
