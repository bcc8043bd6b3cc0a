import pytest
import torch
import torch.nn.functional as F

from rankpool.errors import InputError
from rankpool.functional import global_rank_pool2d, rank_pool1d, rank_pool2d, rank_pool3d
from rankpool.ops import default_backend

MAP = torch.tensor([[[1.0, 3, 2, 5], [2, 1, 4, 2], [5, 2, 3, 1], [1, 3, 2, 4]]])
BACKENDS = pytest.mark.parametrize("backend", [None, "numba", "reference"])


@BACKENDS
def test_a_map_worked_by_hand(backend):
    top, equal = torch.tensor([1, 0, 0, 0]), torch.full([4], 0.25)
    assert rank_pool2d(MAP, top, 2, backend=backend).tolist() == [[[3, 5], [5, 4]]]
    assert rank_pool2d(MAP, equal, 2, backend=backend).tolist() == [[[1.75, 3.25], [2.75, 2.5]]]
    assert global_rank_pool2d(MAP, equal, backend).tolist() == [[[2.5625]]]
    assert global_rank_pool2d(MAP, top, backend).tolist() == [[[4.5]]]  # the top quarter's mean


@pytest.mark.parametrize(
    ("pool", "max_pool", "kernel"),
    [
        (rank_pool1d, F.max_pool1d, [2]),
        (rank_pool2d, F.max_pool2d, (1, 2)),
        (rank_pool3d, F.max_pool3d, (2, 1, 1)),
    ],
)
def test_arguments_mean_what_they_do_in_torch(pool, max_pool, kernel):
    x = torch.randn(2, 3, *[8] * len(kernel))
    options = {"stride": 3, "padding": [k // 2 for k in kernel], "dilation": 2, "ceil_mode": True}
    assert torch.equal(pool(x, torch.eye(2)[0], kernel, **options), max_pool(x, kernel, **options))


@BACKENDS
def test_an_empty_batch(backend):
    x, weights = torch.ones(0, 3, 6, 6, requires_grad=True), torch.ones(4, requires_grad=True)
    out = rank_pool2d(x, weights, 2, backend=backend)
    out.sum().backward()
    assert (out.shape, x.grad.shape, weights.grad.tolist()) == ((0, 3, 3, 3), x.shape, [0] * 4)


def test_half_weights_get_half_gradients():
    weights = torch.full([4], 0.25, dtype=torch.bfloat16, requires_grad=True)
    rank_pool2d(MAP.bfloat16(), weights, 2).sum().backward()
    assert (weights.grad.dtype, weights.grad.tolist()) == (torch.bfloat16, [17, 12, 7, 5])


def test_changing_the_input_before_backward_is_an_error():
    x = MAP.clone()
    out = rank_pool2d(x, torch.ones(4, requires_grad=True), 2)
    x.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_default_backends():
    assert [default_backend(device) for device in ("cpu", "meta")] == ["numba", "reference"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": torch.ones(3)}, "needs 4 weights"),
        ({"weights": torch.ones(2, 4)}, r"must be \(ranks,\) or \(1, ranks\)"),
        ({"weights": torch.tensor(1.0)}, "must be"),
        ({"weights": [1.0, 0, 0, 0]}, "must be a tensor"),
        ({"weights": torch.ones(4, device="meta")}, "weights are on meta"),
        ({"x": MAP.long()}, "not torch.int64"),
        ({"x": MAP[0]}, r"takes \(N, C, H, W\) or \(C, H, W\)"),
        ({"x": MAP[:, :1]}, "too small"),
        ({"backend": "cuda"}, "Choose from numba, triton, reference"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        rank_pool2d(**{"x": MAP, "weights": torch.ones(4), "kernel_size": 2, **change})


def test_a_back_end_that_cannot_run_is_an_error(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InputError, match='"triton" back end'):
        rank_pool2d(torch.ones(1, 1, 2, 23), torch.ones(4), 2, backend="triton")
