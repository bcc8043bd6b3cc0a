import pytest
import torch

from rankpool.ops.stretch import stretch
from rankpool.ops.table import Stretcher


@pytest.mark.parametrize("sets", [(), (3,)])
@pytest.mark.parametrize(
    ("ranks", "counts"),
    [(4, (4,)), (9, (0, 4, 6, 9)), (49, (30,)), (169, (0, 49, 91, 169)), (49, (3136,))],
)
def test_table_is_the_stretch_and_gradient_its_transpose(ranks, counts, sets):
    torch.manual_seed(0)
    weights = torch.randn(*sets, ranks, dtype=torch.float64, requires_grad=True)
    expected = stretch(weights, torch.tensor(counts), counts[-1]).flatten(-2)
    upstream = torch.randn_like(expected)
    stretcher = Stretcher(weights, counts, counts[-1])
    torch.testing.assert_close(stretcher.table(weights), expected)
    (gradient,) = torch.autograd.grad(expected, weights, upstream)
    torch.testing.assert_close(stretcher.gradient(upstream), gradient)
