"""Each method's worked value and limiting cases."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from rankpool.errors import InputError
from rankpool.pooling import create_pool, learned_values
from rankpool.pooling.methods.sampling import _draw_lines

WINDOW = torch.tensor([[[[1.0, 3.0], [2.0, 1.0]]]], dtype=torch.float64)
RAMP = torch.arange(16, dtype=torch.float64).view(1, 1, 4, 4)
RAW = [0.6, 0.4, 0.2, -0.2]
UNIT = {"log_alpha": 0, "log_lambda": 0}
STEM = {"kernel_size": 3, "stride": 2, "padding": 1}


def build(name, options=(), state=(), channels=1):
    pool = create_pool(name, channels, **dict(options)).double().eval()
    with torch.no_grad():
        for key, value in dict(state).items():
            pool.get_parameter(key).copy_(torch.as_tensor(value))
    return pool


def maps(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "options", "state", "expected"),
    [
        ("awp", {}, {"logits": [1, 0, 0, -1]}, 2.265505),
        ("subsample", {}, {}, 1),
        ("ordinal", {}, {"raw_weights": RAW}, 2.333333),
        ("ordinal", {}, {"raw_weights": -1}, 1.75),
        ("owa", {}, {"raw_weights": RAW}, 2.6),
        ("owa", {"constrained": True}, {"raw_weights": RAW}, 2.222222),
        ("topk", {}, {}, 2.5),
        ("rank_weighted", {}, {}, 2.1875),
        ("rank_weighted", {"normalize": True}, {}, 2.333333),
        ("median", {}, {}, 1.5),
        ("softpool", {}, {}, 2.445107),
        ("exp", {"beta": 2}, {}, 2.822010),
        ("exp", {"beta": -1}, {}, 1.255092),
        ("adapool", {"beta": 1}, {}, 1.761045),
        ("adapool", {"beta": 0.5}, {}, 2.103076),
        ("adapool", {"beta": 0.5, "output_size": 1}, {}, 2.103076),
        ("lip", {}, {}, 1.75),
        ("lip", {}, {"weight": [[0, 0, 0], [0, 1, 0], [0, 0, 0]]}, 2.942813),
        ("dpp", {}, UNIT, 1.829079),
        ("dpp", {"symmetric": False}, UNIT, 2.133306),
        ("s3pool", {}, {}, 2.25),
        ("stochastic", {}, {}, 2.142857),
        ("mixed", {}, {}, 2.375),
        ("gated", {}, {"mask": [0.1, 0.2, -0.1, 0.3]}, 2.612468),
        ("random_mixed", {}, {}, 3),
        ("hybrid", {"p": 0.75}, {}, 2.6875),
        ("lp", {}, {}, 1.936492),
        ("lp", {"p": 3}, {}, 2.099168),
        ("fractional", {}, {}, 3),
        ("entropy", {}, {}, 1.5),
        ("entropy", {"hard": True}, {}, 1),
        ("blur", {"kernel_size": 1, "stride": 2, "taps": 3}, {}, 1.75),
    ],
)
def test_worked_value(name, options, state, expected):
    assert build(name, options, state)(WINDOW).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("s3pool", {}, [7.5, 9, 13.5, 15]),
        ("blur", {"kernel_size": 1, "stride": 2, "taps": 3}, [2.5, 4, 8.5, 10]),
        ("blur", {"taps": 3}, [7.5, 8.5, 11.5, 12.5]),
        ("subsample", {}, [0, 2, 8, 10]),
        ("subsample", STEM, [0, 1, 4, 5]),
        ("median", STEM, [2.5, 4, 8.5, 10]),
    ],
)
def test_worked_value_on_a_ramp(name, options, expected):
    assert build(name, options)(RAMP).flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("window", [{}, STEM], ids=["2x2", "stem"])
@pytest.mark.parametrize(
    ("name", "options", "state", "limit"),
    [
        ("ordinal", {"init": "max"}, {}, "max"),
        ("ordinal", {"init": "avg"}, {}, "avg"),
        ("owa", {}, {}, "avg"),
        ("topk", {"k": 1}, {}, "max"),
        ("topk", {"k": 99}, {}, "avg"),
        ("rank_weighted", {"alpha": 1}, {}, "max"),
        ("rank_weighted", {"alpha": 0, "normalize": True}, {}, "avg"),
        ("exp", {"beta": 0}, {}, "avg"),
        ("exp", {"beta": 1}, {}, "softpool"),
        ("exp", {"beta": 1e9}, {}, "max"),
        ("adapool", {"beta": 0}, {}, "softpool"),
        ("lip", {}, {}, "avg"),
        ("dpp", {}, {"log_lambda": -30}, "avg"),
        ("dpp", {"symmetric": False}, {"log_lambda": 25}, "max"),
        ("mixed", {"ratio": 1}, {}, "max"),
        ("mixed", {"ratio": 0}, {}, "avg"),
        ("gated", {}, {"mask": 0}, "mixed"),
        ("gated", {}, {"mask": 1e4}, "max"),
        ("hybrid", {}, {}, "mixed"),
        ("lp", {"p": 1}, {}, "avg"),
        ("lp", {"p": 1e9}, {}, "max"),
        ("entropy", {"bins": 1}, {}, "avg"),
        ("blur", {"taps": 1}, {}, "max"),
    ],
)
def test_limiting_case(name, options, state, limit, window):
    x = maps(2, 3, 7, 8).abs()
    actual = build(name, options | window, state, channels=3)(x)
    assert_close(actual, build(limit, window, channels=3)(x), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", ["adapool", "blur", "dpp", "entropy", "lp", "softpool"])
def test_a_constant_map_is_kept_at_the_borders_too(name):
    y = build(name, STEM)(torch.full((1, 1, 5, 6), 2.5, dtype=torch.float64))
    assert_close(y, torch.full_like(y, 2.5))


def test_softpool_has_the_exact_gradient():
    x = WINDOW.clone().requires_grad_()
    build("softpool")(x).backward()
    expected = [-0.036763, 0.948945, 0.124582, -0.036763]
    assert x.grad.flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_exp_follows_a_shift_and_reaches_the_minimum():
    x = maps(1, 1, 6, 6)
    assert_close(build("exp")(x + 1e4), build("exp")(x) + 1e4)
    assert_close(build("exp", {"beta": -1e9})(x), -F.max_pool2d(-x, 2))


def test_adapools_likeness_term_follows_a_scaling():
    pool, x = build("adapool", {"beta": 1}), maps(1, 1, 6, 6)
    assert_close(pool(-1e6 * x), -1e6 * pool(x))


def test_symmetric_dpp_picks_the_value_farthest_from_the_mean():
    x = torch.tensor([[[[3.0, 3.0], [2.0, 0.0]]]], dtype=torch.float64)
    assert build("dpp", {}, {"log_lambda": 10})(x).item() == pytest.approx(0, abs=1e-9)


def test_full_dpp_is_lite_when_its_convolution_averages_the_window():
    taps = {"reference.conv.weight": [[0, 0, 0], [0, 0.25, 0.25], [0, 0.25, 0.25]]}
    x = maps(2, 1, 7, 6)
    assert_close(build("dpp", {"full": True}, UNIT | taps)(x), build("dpp", {}, UNIT)(x))


def test_lp_is_torchs_up_to_a_factor():
    x = maps(2, 1, 6, 6).abs()
    assert_close(build("lp", {"p": 3})(x) * 4 ** (1 / 3), F.lp_pool2d(x, 3, 2))
    assert learned_values(build("lp", {"p": 3}))["p"].item() == pytest.approx(3)


def test_owa_penalties():
    penalties = build("owa", {}, {"raw_weights": RAW}).penalties()
    assert penalties.tolist() == pytest.approx([0, 0.2, 0.24], abs=1e-6)


@pytest.mark.parametrize(
    ("name", "options"), [("stochastic", {}), ("hybrid", {"p": 0.75}), ("hybrid", {"p": 0.1})]
)
def test_training_draws_average_to_the_evaluation(name, options):
    torch.manual_seed(0)
    pool = build(name, options)
    expected = pool(WINDOW).item()
    draws = pool.train()(WINDOW.expand(20_000, 1, 2, 2))
    assert set(draws.unique().tolist()) == ({1, 2, 3} if name == "stochastic" else {1.75, 3})
    assert draws.mean().item() == pytest.approx(expected, abs=0.02)


def test_stochastic_draws_only_positive_values_and_never_padding():
    pool = build("stochastic", {"padding": 1}).train()
    negative = -WINDOW.expand(100, 1, 2, 2)
    assert torch.equal(pool(negative), negative)  # each window has one real cell
    x = torch.tensor([[0.0, -4.0], [5.0, 0.0]], dtype=torch.float64).repeat(100, 1, 1, 1)
    y = build("stochastic").train()(x.requires_grad_())
    assert (y == 5).all()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], (x == 5).double())


def test_random_mixed_evaluates_with_each_channels_majority():
    torch.manual_seed(0)
    pool, x = build("random_mixed", channels=16).train(), WINDOW.expand(1, 16, 2, 2)
    draws = torch.cat([pool(x) for _ in range(5)])
    assert set(draws.unique().tolist()) == {1.75, 3}
    assert torch.equal(pool.eval()(x), draws.median(0, keepdim=True).values)


def test_s3pool_keeps_a_share_of_each_band_in_order():
    torch.manual_seed(0)
    draws = torch.stack([_draw_lines(5, 2, 4, "cpu") for _ in range(100)])
    assert (draws.diff() > 0).all()
    assert (draws // 4 == torch.tensor([0, 0, 1, 1, 2])).all()
    assert draws.unique().tolist() == list(range(10))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_s3pool_draws_average_to_the_evaluation(layout):
    torch.manual_seed(0)
    pool, x = build("s3pool"), maps(1, 2, 4, 5).contiguous(memory_format=layout)
    expected = pool(x)
    mean = torch.stack([pool.train()(x) for _ in range(400)]).mean(0)
    assert_close(mean, expected, atol=0.15, rtol=0)


def test_fractional_windows():
    x = maps(1, 1, 8, 8)
    assert torch.equal(build("fractional", {"overlap": False})(x), F.max_pool2d(x, 2))
    assert torch.equal(build("fractional", {"ratio": 7 / 8})(x), F.max_pool2d(x, 2, 1))
    columns = torch.arange(8.0).expand(1, 1, 8, 8)
    ends = build("fractional", {"ratio": 5 / 8, "overlap": False})(columns)[0, 0, 0]
    assert (ends - 1).tolist() == [0, 2, 3, 5, 6]
    assert build("fractional")(columns)[0, 0, 0, 0] == 2  # three cells wide
    assert build("fractional", {"ratio": 1 / math.sqrt(2)})(x).shape == (1, 1, 5, 5)


def test_blur_alone_is_subsampling_or_averaging():
    x, alone = maps(1, 1, 6, 6), {"kernel_size": 1, "stride": 2}
    assert_close(build("blur", alone | {"taps": 1})(x), x[..., ::2, ::2])
    assert_close(build("blur", alone | {"taps": 2})(x), F.avg_pool2d(x, 2))


def test_strided_is_a_padded_3x3_convolution():
    pool, x = build("strided"), maps(1, 1, 7, 8)
    expected = F.conv2d(x, pool.conv.weight, pool.conv.bias, stride=2, padding=1)
    assert pool.conv.kernel_size == (3, 3)
    assert_close(pool(x), expected[..., :3, :])


@pytest.mark.parametrize(
    ("name", "options"),
    [("ordinal", {}), ("owa", {"constrained": True}), ("mixed", {}), ("adapool", {"beta": 0.5})],
)
def test_constraints_hold_in_a_plain_loop_and_do_not_trap(name, options):
    pool = copy.deepcopy(build(name, options)).train()
    (stored,) = pool.parameters()
    optimizer = torch.optim.SGD([stored], lr=0.5)

    def push(sign):
        for _ in range(30):
            optimizer.zero_grad()
            (-sign * pool(WINDOW)).sum().backward()
            optimizer.step()
            assert ((stored >= 0) & (stored <= 1)).all()
        return pool(WINDOW).item()

    high, low = push(1), push(-1)
    assert high > 2.4
    assert low < 1.8
    assert push(1) == pytest.approx(high, abs=0.05)


def test_an_optimizer_projects_only_its_own_parameters():
    outsider = build("mixed", {}, {"ratio": 2})
    torch.optim.SGD(build("mixed").parameters()).step()
    assert outsider.ratio.item() == 2
    assert outsider(WINDOW).item() == 3


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("topk", {"k": 0}, "k must be a positive integer"),
        ("rank_weighted", {"alpha": 0}, "every weight 0"),
        ("exp", {"beta": "high"}, "beta must be a finite number"),
        ("exp", {"frozen": "false"}, "frozen must be true or false"),
        ("exp", {"sharing": "network"}, "Choose from: layer, channel"),
        ("lp", {"p": 0.5}, "at least 1"),
        ("hybrid", {"p": 50}, "at most 1"),
        ("s3pool", {"grid": 3}, "'s3pool' needs a grid"),
        ("fractional", {"ratio": 0}, "above 0"),
        ("subsample", {"padding": 1, "dilation": 2}, "'subsample' cannot do"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        create_pool(name, 4, **options)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dpp", {}, "4 channels, but the input has 1"),
        ("adapool", {"output_size": 3}, r"this input gives \(1, 1\)"),
    ],
)
def test_an_input_that_does_not_fit_is_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        create_pool(name, 4, **options)(WINDOW)
