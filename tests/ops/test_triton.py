"""The Triton kernels against the definition: on a GPU if there is one, else in the interpreter."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rankpool import functional
from rankpool.ops.geometry import dense, make_window
from rankpool.ops.problem import describe
from tests.ops.strategies import geometries

triton = pytest.importorskip("triton")

from rankpool.ops import triton as backend  # noqa: E402
from rankpool.ops.triton import bitonic, tiles, unrolled  # noqa: E402

# The interpreter computes with NumPy, which warns about infinities and about idle lanes.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
POOLS = {1: functional.rank_pool1d, 2: functional.rank_pool2d, 3: functional.rank_pool3d}
# The interpreter rounds to bfloat16 by cutting off, which can be a whole unit out.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
ODD_VALUES = (math.nan, -math.nan, math.inf, -math.inf, -math.inf, -0.0)

STEM = {"kernel_size": 3, "stride": 2, "padding": 1}
FIVE = {"kernel_size": 5, "stride": 3, "padding": 2}
CASES = {
    "2x2": ((2, 3, 6, 8), {"kernel_size": 2}),
    "2x2-odd": ((2, 3, 7, 5), {"kernel_size": 2}),
    "2x2-ceil": ((2, 3, 5, 7), {"kernel_size": 2, "ceil_mode": True}),
    "stem": ((1, 3, 7, 8), STEM),
    "3x3-stride-1": ((1, 3, 5, 4), {"kernel_size": 3, "stride": 1, "padding": 1}),
    "more-windows-than-cells": ((1, 2, 3, 4), {"kernel_size": 2, "stride": 1, "padding": 1}),
    "empty-window": ((2, 3, 1), {"kernel_size": 2, "stride": 1, "padding": 1, "dilation": 2}),
    "gaps": ((2, 3, 50), {"kernel_size": 2, "stride": 20}),
    "2x2x2": ((1, 2, 4, 5, 4), {"kernel_size": 2}),
    "5x5": ((1, 2, 7, 6), FIVE),
    "dilated": ((1, 2, 45), {"kernel_size": 20, "stride": 3, "padding": 4, "dilation": 2}),
    "global": ((2, 3, 7, 7), {"kernel_size": 7}),
}


@pytest.fixture(autouse=True)
def poisoned_memory():
    """In deterministic mode fresh tensors hold NaN, so a cell that no kernel wrote shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def set_limit(monkeypatch):
    """Change one of the back end's limits, so that small inputs take the path of large ones."""

    def forget_plans():
        backend.plan_forward.cache_clear()
        backend.plan_backward.cache_clear()

    forget_plans()
    yield monkeypatch.setattr
    forget_plans()


def sample(shape, geometry, channels_last=False, per_channel=False, dtype=torch.float32):
    """An input full of ties, and weights of both signs."""
    x = (torch.randn(shape) * 2).round().div(2).to(DEVICE, dtype)
    cells = make_window(len(shape) - 2, **geometry).cells
    weights = torch.randn((shape[1], cells) if per_channel else cells, dtype=torch.float64) / cells
    return dense(x, channels_last), weights.to(DEVICE, torch.promote_types(dtype, torch.float32))


def spoil(x, share):
    odd = torch.tensor(ODD_VALUES)[torch.randint(len(ODD_VALUES), x.shape)].to(x)
    return x.copy_(torch.where(torch.rand(x.shape).to(DEVICE) < share, odd, x))


def results(x, weights, geometry, name):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    out = POOLS[x.dim() - 2](x, weights, **geometry, backend=name)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out, *torch.autograd.grad(out, (x, weights), upstream)


def assert_matches_definition(x, weights, geometry):
    out, grad_x, grad_weights = results(x, weights, geometry, "triton")
    expected = results(x, weights, geometry, "reference")
    close = {"rtol": TOLERANCE[x.dtype], "atol": TOLERANCE[x.dtype], "equal_nan": True}
    torch.testing.assert_close(out, expected[0], **close)
    torch.testing.assert_close(grad_x, expected[1], **close)
    if expected[2].isfinite().all():
        tolerance = TOLERANCE[weights.dtype]
        scale = math.sqrt(out.numel())
        torch.testing.assert_close(
            grad_weights, expected[2], rtol=tolerance, atol=tolerance * scale
        )
    else:
        assert not grad_weights.isfinite().all()


@pytest.mark.parametrize("channels_last", [False, True], ids=["planes", "channels-last"])
@pytest.mark.parametrize("case", CASES)
def test_common_windows(case, channels_last):
    shape, geometry = CASES[case]
    assert_matches_definition(*sample(shape, geometry, channels_last), geometry)


@settings(max_examples=25)
@given(
    geometries(longest=(20, 4, 1)),
    st.booleans(),
    st.booleans(),
    st.sampled_from(list(TOLERANCE)),
    st.booleans(),
)
def test_any_geometry(case, channels_last, per_channel, dtype, finite):
    torch.manual_seed(0)
    window, size = case
    shape, geometry = (1, 2, *size), window._asdict()
    x, weights = sample(shape, geometry, channels_last, per_channel, dtype)
    assert_matches_definition(x if finite else spoil(x, 0.2), weights, geometry)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", ["2x2", "5x5"])
def test_dtypes(case, dtype):
    shape, geometry = CASES[case]
    x, weights = sample(shape, geometry, dtype=dtype)
    # In float64 these differences break ties, but would vanish in float32.
    assert_matches_definition(x + torch.randint_like(x, 3) * 1e-12, weights, geometry)


@pytest.mark.parametrize("share", [0.03, 0.6], ids=["few", "many"])
@pytest.mark.parametrize("case", ["2x2-ceil", "stem", "5x5", "global"])
def test_nan_infinities_and_signed_zeros(case, share):
    shape, geometry = CASES[case]
    x, weights = sample(shape, geometry)
    weights[::3] = 0
    assert_matches_definition(spoil(x, share), weights, geometry)


@pytest.mark.parametrize("case", ["2x2-ceil", "stem", "5x5"])
def test_top_weight_alone_is_exactly_max_pooling_on_a_masked_input(case):
    shape, geometry = CASES[case]
    x, weights = sample(shape, geometry)
    x[x < 0] = -math.inf
    weights.zero_()[0] = 1
    out = functional.rank_pool2d(x, weights, **geometry, backend="triton")
    assert torch.equal(out, torch.nn.functional.max_pool2d(x, **geometry))


@pytest.mark.parametrize("case", ["2x2", "stem", "global"])
def test_ignored_infinities_leave_the_weight_gradient_finite(case):
    shape, geometry = CASES[case]
    x, weights = sample(shape, geometry)
    x[:, :, 2, 2] = -math.inf
    weights[len(weights) // 3 :] = 0
    assert results(x, weights, geometry, "reference")[2].isfinite().all()
    assert_matches_definition(x, weights, geometry)


@pytest.mark.parametrize("per_channel", [False, True], ids=["shared", "per-channel"])
@pytest.mark.parametrize(
    ("shape", "channels_last"), [((5, 2, 20, 26), False), ((2, 100, 4, 10), True)], ids=str
)
def test_programs_that_take_several_tiles(set_limit, shape, channels_last, per_channel):
    set_limit(unrolled, "ENOUGH_PROGRAMS", 3)
    geometry = {"kernel_size": 2}
    assert_matches_definition(*sample(shape, geometry, channels_last, per_channel), geometry)


@pytest.mark.parametrize("per_channel", [False, True], ids=["shared", "per-channel"])
@pytest.mark.parametrize("channels_last", [False, True], ids=["planes", "channels-last"])
def test_sorting_programs_that_take_several_tiles(set_limit, channels_last, per_channel):
    set_limit(bitonic, "FORWARD_PROGRAMS", 1)
    set_limit(bitonic, "MAX_PARTIAL_SUMS", 0)
    geometry = {"kernel_size": 33, "padding": 9}
    assert_matches_definition(*sample((2, 5, 90), geometry, channels_last, per_channel), geometry)


@pytest.mark.parametrize("case", ["2x2", "stem", "5x5"])
def test_64_bit_indices(set_limit, case):
    set_limit(tiles, "MAX_INT32_EXTENT", 0)
    shape, geometry = CASES[case]
    assert_matches_definition(*sample(shape, geometry, case == "stem"), geometry)


def test_offsets_past_2_to_the_31():
    # Only the windows' pages are ever touched, so this needs address space and hardly any memory.
    stride = 2**29 + 2**20
    x = torch.empty(0, dtype=torch.float16, device=DEVICE)
    x.set_(torch.UntypedStorage(2 * (4 * stride + 40), device=DEVICE))
    windows = x.unfold(0, 40, stride).copy_(torch.randn(5, 40))
    for cells in (4, 40):
        weights = torch.rand(cells, device=DEVICE) / cells
        out = functional.rank_pool1d(x[None, None], weights, cells, stride, backend="triton")
        expected = windows[:, :cells].float().sort(descending=True).values.mul(weights).sum(1)
        torch.testing.assert_close(out.flatten(), expected.half(), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("size", [(1, 1), (1, 3), (14, 14), (56, 56), (65, 65)], ids=str)
def test_global_windows(size):
    geometry = {"kernel_size": size}
    assert_matches_definition(*sample((1, 2, *size), geometry), geometry)


@pytest.mark.parametrize("per_channel", [False, True], ids=["shared", "per-channel"])
@pytest.mark.parametrize("finite", [True, False], ids=["finite", "non-finite"])
def test_oversize_windows(set_limit, per_channel, finite):
    set_limit(bitonic, "MAX_CELLS", 0)
    geometry = {"kernel_size": 6, "stride": 2, "padding": 3, "ceil_mode": True}
    x, weights = sample((2, 3, 9, 8), geometry, per_channel, per_channel, torch.float16)
    assert_matches_definition(x if finite else spoil(x, 0.3), weights, geometry)


def test_strided_and_misaligned_inputs():
    geometry = {"kernel_size": 2}
    x, weights = sample((2, 3, 8, 12), geometry)
    assert_matches_definition(x[:, :, 1:, ::2].transpose(2, 3), weights, geometry)
    assert_matches_definition(x.flatten()[1:97].view(1, 2, 6, 8), weights, geometry)


@pytest.mark.parametrize("limit", [bitonic.MAX_CELLS, 0], ids=["bitonic", "oversize"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_gradient_penalty(set_limit, dtype, limit):
    set_limit(bitonic, "MAX_CELLS", limit)
    geometry = {"kernel_size": 3, "stride": 2, "padding": 1}
    inputs = [tensor.requires_grad_() for tensor in sample((2, 2, 9), geometry, dtype=dtype)]

    def penalty_gradients(name):
        out = functional.rank_pool1d(*inputs, **geometry, backend=name)
        grads = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

    tolerance = {"rtol": TOLERANCE[dtype], "atol": 10 * TOLERANCE[dtype]}
    torch.testing.assert_close(*map(penalty_gradients, ("triton", "reference")), **tolerance)


@pytest.mark.parametrize(
    ("size", "geometry"),
    [((112, 112), {"kernel_size": 2}), ((112, 112), STEM), ((56, 56), {**STEM, "stride": 1})],
)
def test_common_windows_take_the_fast_kernels(size, geometry):
    window = make_window(2, **geometry)
    problem = describe(8, 64, size, window, False, torch.float32, torch.device(DEVICE), 1)
    assert unrolled.suits_backward(problem)
