"""Windows too large for one thread block. These use torch's sort, and so an unfolded copy."""

import math

import torch
from torch import Tensor

from rankpool.ops.geometry import unfold
from rankpool.ops.problem import Problem


def forward(problem: Problem, x: Tensor, order: Tensor | None, table: Tensor, out: Tensor) -> None:
    ranked, weights, _, _ = _rank(problem, x, order, table)
    out.copy_((ranked * weights).sum(-1).view(out.shape))


def backward(
    problem: Problem,
    x: Tensor,
    order: Tensor | None,
    table: Tensor,
    grad_out: Tensor,
    grad_x: Tensor,
    grad_table: Tensor,
) -> None:
    ranked, weights, sources, rows = _rank(problem, x, order, table)
    grad = grad_out.flatten(2).unsqueeze(-1).to(table.dtype)

    # Unlike `index_add_`, an accumulating `index_put_` sorts its indices and uses no atomics.
    planes, area = problem.batch * problem.channels, math.prod(problem.size)
    plane = torch.arange(planes, device=x.device).view(*x.shape[:2], 1, 1)
    total = table.new_zeros(planes, area + 1)  # the last column takes the padding's share
    total.index_put_((plane, sources), grad * weights, accumulate=True)
    grad_x.copy_(total[:, :area].view(x.shape))

    shares = (grad * ranked).masked_fill_(sources == area, 0)
    shares = shares.sum_to_size(problem.weight_sets, *shares.shape[2:])
    by_row = grad_table.zero_().view(problem.table_shape).transpose(0, 1)
    by_row.index_put_((rows,), shares.transpose(0, 1), accumulate=True)


def _rank(
    problem: Problem, x: Tensor, order: Tensor | None, table: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sorted values (N, C, windows, cells), their weights and places, and each window's row."""
    area, cells = math.prod(problem.size), problem.window.cells
    places = torch.arange(area, device=x.device).view(problem.size)
    # Padding gets the last place of all, so that it loses its ties with a real -inf.
    places = unfold(places, problem.window, fill=area).reshape(-1, cells).sort().values
    counts = (places < area).sum(-1)
    occurs = counts.new_zeros(cells + 1).index_fill_(0, counts, 1)
    rows = occurs.cumsum(0)[counts] - 1
    weights = table.view(problem.table_shape)[:, rows]

    def windows_of(batch: Tensor, padding: float) -> Tensor:
        return torch.nn.functional.pad(batch.flatten(2), (0, 1), value=padding)[:, :, places]

    keys = windows_of(x if order is None else order, -math.inf)
    ranks = keys.argsort(dim=-1, descending=True, stable=True)
    ranked = windows_of(x, 0.0).gather(-1, ranks).to(table.dtype)
    ranked.masked_fill_((weights == 0) & ranked.isinf(), 0)
    return ranked, weights, places.expand_as(ranks).gather(-1, ranks), rows
