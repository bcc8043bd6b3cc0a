"""The table that the fused back ends read: the weights, stretched to each count of real cells."""

import functools

import torch
from torch import Tensor

from rankpool.ops.stretch import stretch

MOST_MATRIX_ENTRIES = 1 << 14
MOST_PRODUCT_ENTRIES = 1 << 12  # above this, oneDNN may round a product to bfloat16


class Stretcher:
    """The linear map from weights like these to a table of `counts` by `cells`, and its transpose."""

    def __init__(self, weights: Tensor, counts: tuple[int, ...], cells: int):
        self._ranks, self._counts, self._cells = weights.shape[-1], counts, cells
        self._is_identity = self._ranks == cells and counts == (cells,)
        self._matrix: Tensor | None = None
        entries = self._ranks * len(counts) * cells
        if not self._is_identity and entries <= MOST_MATRIX_ENTRIES:
            self._matrix = _matrix(self._ranks, counts, cells, weights.dtype, weights.is_cuda)
        # Elsewhere autocast or TF32 would round a matrix product.
        self._may_multiply = (
            weights.is_cpu and weights.dim() == 1 and entries <= MOST_PRODUCT_ENTRIES
        )
        if self._matrix is not None and self._may_multiply:
            self._transposed = self._matrix.T

    def keep_on(self, device: torch.device) -> None:
        """Save the copy to a CUDA device in each call.

        Only for plain eager calls: a CUDA graph's memory pool must not hold a cached tensor.
        """
        if self._matrix is not None and not torch.cuda.is_current_stream_capturing():
            self._matrix = _on_device(self._matrix, device)

    def table(self, weights: Tensor) -> Tensor:
        if self._is_identity:
            return weights.contiguous().resolve_neg()
        if self._matrix is None:
            return torch.cat([_stretch(weights, n, self._cells) for n in self._counts], -1)
        if self._may_multiply:
            return self._matrix.mv(weights)
        matrix = self._matrix.to(weights.device, non_blocking=True)
        return (weights.unsqueeze(-2) * matrix).sum(-1).contiguous()

    def gradient(self, grad_table: Tensor) -> Tensor:
        if self._is_identity:
            return grad_table
        if self._matrix is None:
            # The transpose of stretching m weights to v ranks is stretching v to m, times m / v.
            m = self._ranks
            grad = grad_table.new_zeros(*grad_table.shape[:-1], m)
            for row, v in zip(grad_table.split(self._cells, -1), self._counts, strict=True):
                if v:
                    grad.add_(_stretch(row[..., :v], m, m), alpha=m / v)
            return grad
        if self._may_multiply:
            return self._transposed.mv(grad_table)
        matrix = self._matrix.to(grad_table.device, non_blocking=True)
        return (grad_table.unsqueeze(-1) * matrix).sum(-2).contiguous()


def _stretch(weights: Tensor, count: int, width: int) -> Tensor:
    return stretch(weights, torch.full((), count, device=weights.device), width)


# Neither cache ever drops an entry, because a CUDA graph may point at it.
@functools.cache
def _matrix(m: int, counts: tuple[int, ...], cells: int, dtype: torch.dtype, pin: bool) -> Tensor:
    """(len(counts) * cells, m), on the host."""
    identity = torch.eye(m, dtype=dtype, device="cpu")
    matrix = stretch(identity, torch.tensor(counts, device="cpu"), cells).flatten(1).T.contiguous()
    return matrix.pin_memory() if pin else matrix


@functools.cache
def _on_device(matrix: Tensor, device: torch.device) -> Tensor:
    return matrix.to(device)
