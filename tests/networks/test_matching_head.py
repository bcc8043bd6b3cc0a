import math

import pytest
import torch

from rankpool.networks.matching_head import FullContext, MatchingHead


def test_worked_example():
    support = torch.tensor([[[1.0, 0], [0, 1], [1, 1]]])
    query = torch.tensor([[[2.0, 0]]])
    log_probs = MatchingHead(scale=1)(support, torch.tensor([0, 1, 0]), query, n_way=2)
    assert log_probs.exp().flatten().tolist() == pytest.approx([0.825978, 0.174022], abs=1e-6)


def test_the_querys_length_lifts_the_cosines_bound_on_the_loss():
    support = torch.tensor([[[1.0]] + [[-1.0]] * 19])
    query, labels = torch.tensor([[[200.0]]]), torch.arange(20)
    bounded, free = (MatchingHead(scale)(support, labels, query, 20)[0, 0] for scale in (1, None))
    assert -bounded[0] == pytest.approx(math.log(1 + 19 / math.e**2))
    assert free[:2].tolist() == pytest.approx([0, -400])  # e^-400 would underflow


def test_support_order_is_irrelevant_and_gradients_are_exact():
    torch.manual_seed(0)
    support, query = (torch.randn(2, n, 3, dtype=torch.float64, requires_grad=True) for n in (5, 4))
    labels, order, head = torch.tensor([0, 1, 1, 2, 0]), torch.randperm(5), MatchingHead()
    log_probs = head(support, labels, query, 3)
    torch.testing.assert_close(head(support[:, order], labels[order], query, 3), log_probs)
    torch.testing.assert_close(log_probs.exp().sum(-1), torch.ones(2, 4, dtype=torch.float64))
    assert torch.autograd.gradcheck(lambda s, q: head(s, labels, q, 3), (support, query))


def test_full_context_keeps_queries_apart_and_is_the_identity_at_zero():
    torch.manual_seed(0)
    context, support, query = FullContext(4, steps=3), torch.randn(2, 5, 4), torch.randn(2, 3, 4)
    together = context(support, query)[1]
    assert not torch.allclose(together, query)
    torch.testing.assert_close(context(support[1:], query[1:, 2:])[1], together[1:, 2:])
    for parameter in context.parameters():
        parameter.detach().zero_()
    torch.testing.assert_close(context(support, query), (support, query))
