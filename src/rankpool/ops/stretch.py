"""Rank weights for windows that hold another number of cells than there are weights."""

import torch
from torch import Tensor


def stretch(weights: Tensor, counts: Tensor, width: int) -> Tensor:
    """Stretch weights (..., m) to each of `counts` ranks, giving (..., *counts.shape, width).

    With W(t) the piecewise-linear cumulative sum through (r/m, w[0] + ... + w[r-1]), rank r of
    v gets W((r+1)/v) - W(r/v). Ranks from v on get 0.
    """
    m = weights.shape[-1]
    ranks, counts = torch.arange(width + 1, device=weights.device), counts.unsqueeze(-1)
    edges = torch.minimum(ranks, counts)
    stretched = sums_between(weights, edges * m, counts.clamp(min=1))
    unchanged = torch.nn.functional.pad(weights, (0, 1))[..., edges[..., :-1].clamp(max=m)]
    return torch.where(counts == m, unchanged, stretched.to(weights.dtype))


def sums_between(values: Tensor, edges: Tensor, divisor: Tensor) -> Tensor:
    """The sums of `values` from each of the places `edges / divisor` to the next.

    A value that an edge cuts counts in proportion. Whole-number edges keep that exact.
    """
    # Differences of a running sum cancel, so it is kept in float64 wherever that exists.
    wide = values.to(torch.float32 if values.device.type == "mps" else torch.float64)
    slopes = torch.nn.functional.pad(wide, (0, 1))
    knots = torch.nn.functional.pad(wide.cumsum(-1), (1, 0))
    knot = edges // divisor
    share = (edges - knot * divisor).to(wide.dtype) / divisor.to(wide.dtype)
    cumulative = knots[..., knot] + share * slopes[..., knot]
    return cumulative[..., 1:] - cumulative[..., :-1]


def median_weights(cells: int, device: torch.device | None = None) -> Tensor:
    """Weights that stretch to the exact median of any number of values up to `cells`.

    There are 2 * cells of them. Their mass straddles the middle so narrowly that it falls on one
    rank of an odd count, and half on each of the two middle ranks of an even count.
    """
    weights = torch.zeros(2 * cells, device=device)
    weights[cells - 1 : cells + 1].fill_(0.5)
    return weights
