import functools
import math
import os
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from rankpool.ops import make_window, rank_pool
from rankpool.ops.geometry import is_channels_last, whole_map
from rankpool.ops.numba import huge_window, regions, sums
from tests.ops.strategies import geometries, output_and_gradients, tied

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
STEM = make_window(2, 3, 2, 1)
FORMATS = pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_matches_reference(x, weights, window):
    actual = output_and_gradients(x, weights, window, "numba")
    expected = output_and_gradients(x, weights, window, "reference")
    if not (is_finite := expected[2].isfinite()).all():  # the definition may spoil more of them
        assert not actual[2].isfinite().all()
        actual, expected = ((*own[:2], own[2].where(is_finite, 0)) for own in (actual, expected))
    for a, b in zip(actual, expected, strict=True):
        scale = 1 + b.detach().nan_to_num(0, 0, 0).abs().max().item()
        tolerance = TOLERANCE[b.dtype]
        torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    assert is_channels_last(actual[0]) == is_channels_last(expected[0])


@settings(max_examples=40)
@given(geometries(), st.sampled_from([1, 3, 20]), st.booleans(), st.booleans())
def test_random_geometries(geometry, channels, channels_last, per_channel):
    torch.manual_seed(0)
    window, size = geometry
    weights = torch.randn(channels, window.cells)
    x = tied(2, channels, *size, channels_last=channels_last)
    assert_matches_reference(x, weights if per_channel else weights[0], window)


@FORMATS
@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        pytest.param((70, 16, 7, 7), (2,), id="many-small-maps"),
        pytest.param((2, 6, 29, 71), (2,), id="odd-long-rows"),
        pytest.param((1, 32, 99, 80), (3, 2, 1), id="strips-with-halos"),
        pytest.param((40, 16, 60, 50), (3, 2, 1), id="steps-with-carry"),
        pytest.param((1, 3, 230, 190), (3, 1, 1), id="flat-rows"),
        pytest.param((1, 3, 201, 301), (3, 2, 1), id="spaced-lanes"),
        pytest.param((1, 5, 3, 9000), (3, 2, 1), id="narrow-buffer"),
        pytest.param((1, 16, 90, 60), (2, 5, 1), id="gaps"),
        pytest.param((1, 20, 9000), (3, 1, 1, 40), id="1d-dilated"),
        pytest.param((1, 16, 37, 14, 15), (2, 1, 0), id="3d-slabs"),
        pytest.param((1, 16, 70, 40), (6, 2, 3, 1, True), id="large-window"),
    ],
)
def test_inputs_that_are_cut_into_tasks(shape, arguments, channels_last):
    window = make_window(len(shape) - 2, *arguments)
    x = tied(*shape, channels_last=channels_last)
    assert_matches_reference(x, torch.randn(window.cells), window)


@FORMATS
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (7, 7), (13, 9), (56, 56)])
@pytest.mark.parametrize("weights_shape", [(49,), (20, 49)])
def test_global_pooling(size, weights_shape, channels_last):
    x = tied(3, 20, *size, channels_last=channels_last)
    assert_matches_reference(x, torch.randn(weights_shape), whole_map(size))


@FORMATS
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("window", [make_window(2, 3, 2), whole_map((61, 41))], ids=["3", "all"])
def test_dtypes(dtype, window, channels_last):
    x = tied(1, 20, 61, 41, channels_last=channels_last, dtype=dtype)
    weights = torch.randn(window.cells, dtype=torch.promote_types(dtype, torch.float32))
    assert_matches_reference(x, weights, window)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("weight", [1, 0.5, 1.5, 0.3])
def test_every_half_value_is_read_and_rounded_as_torch_does(dtype, weight):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, -1)
    out = rank_pool(x, torch.tensor([weight]), make_window(1, 1), "numba")
    torch.testing.assert_close(out, (x.float() * weight).to(dtype), rtol=0, atol=0, equal_nan=True)


@FORMATS
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf, -0.0])
def test_special_values(special, channels_last):
    x = tied(2, 16, 9, 9, channels_last=channels_last)
    x[0, 0, 2, 4] = x[1, 5, 0, 0] = x[1, 5, 0, 1] = special
    for weights in (torch.eye(9)[4], torch.eye(9)[0]):
        assert_matches_reference(x, weights, STEM)


@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("sets", [(), (2,)])
@pytest.mark.parametrize("side", [2, 3, 13])  # each way that the table is made
def test_an_infinite_value_spoils_only_its_ranks_gradient(side, sets, special):
    window, x = make_window(2, side, side, 1), torch.randn(1, 2, 3 * side, 3 * side)
    x[0, 0, side, side] = special
    weights = torch.rand(*sets, window.cells)
    actual, expected = (
        output_and_gradients(x, weights, window, backend)[2] for backend in ("numba", "reference")
    )
    assert expected.isfinite().sum() == expected.numel() - 1
    torch.testing.assert_close(actual, expected, equal_nan=True)


@settings(max_examples=30)
@given(geometries(), st.booleans(), st.booleans(), st.sampled_from(list(TOLERANCE)), st.booleans())
def test_the_route_of_huge_windows(geometry, channels_last, per_channel, dtype, is_odd):
    torch.manual_seed(0)
    window, size = geometry
    x = tied(2, 3, *size, channels_last=channels_last, dtype=dtype)
    weights = torch.randn(3, window.cells, dtype=torch.promote_types(dtype, torch.float32))
    if is_odd:
        weights[:, 0] = 0
        for special in (math.nan, -math.nan, math.inf, -math.inf, -0.0):
            x.masked_fill_(torch.rand(x.shape) < 0.02, special)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huge_window, "suits", lambda problem: 0 not in problem.counts)
        assert_matches_reference(x, weights if per_channel else weights[0], window)


def test_a_huge_window_takes_that_route_to_the_second_order_on_any_threads(monkeypatch):
    monkeypatch.setattr("rankpool.ops.numba._run", None)
    x, weights = tied(1, 2, 100, 90).requires_grad_(), torch.randn(49, requires_grad=True)

    def derivatives(backend):
        y = rank_pool(x, weights, whole_map((100, 90)), backend).square().sum()
        first = torch.autograd.grad(y, (x, weights), create_graph=True)
        return *first, *torch.autograd.grad((first[0] * x.cos()).sum() + first[1][3], (x, weights))

    alone = derivatives("numba")
    torch.testing.assert_close(alone, derivatives("reference"), rtol=1e-3, atol=1e-3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert all(map(torch.equal, alone, derivatives("numba")))


def test_a_new_size_of_map_keeps_little_memory():
    def pool(width):
        rank_pool(torch.zeros(1, 16, 100, width), torch.ones(49), whole_map((100, width)), "numba")

    pool(100)
    tracemalloc.start()
    pool(101)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 4 * 100 * 101


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_cut_cache_file_is_written_again(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compile_anew = functools.partial(sums.flush_routine.__wrapped__, torch.float32)
    compile_anew()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(file, file.stat().st_size // 2)
    assert [compile_anew().cache_hits for _ in range(2)] == [0, 1]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, ::2, 1:, ::3],
        lambda x: x.transpose(2, 3),
        lambda x: x.permute(1, 0, 3, 2),
        lambda x: x[:1, :, :1].expand(x.shape),
        lambda x: x.contiguous(memory_format=torch.channels_last)[:, 3:, :-1],
        lambda x: torch.complex(x, x).conj().imag,
    ],
)
def test_any_strides(view):
    assert_matches_reference(view(tied(6, 9, 10, 11)), torch.randn(18)[::2], STEM)


@FORMATS
@pytest.mark.parametrize("shape", [(8, 6, 28, 28), (8, 16, 7, 7)])
def test_top_weight_is_max_pooling_bit_for_bit(shape, channels_last):
    x = tied(*shape, channels_last=channels_last).mul(1.1).add(0.1).relu().requires_grad_()
    actual = rank_pool(x, torch.tensor([1.0, 0, 0, 0]), make_window(2, 2), "numba")
    expected = F.max_pool2d(x, 2)
    upstream = torch.randn_like(expected)
    grads = [torch.autograd.grad(y, x, upstream)[0] for y in (actual, expected)]
    for a, b in ((actual, expected), grads):
        assert a.stride() == b.stride()
        assert torch.equal(a.view(torch.int32), b.view(torch.int32))


@FORMATS
def test_results_do_not_depend_on_the_threads(channels_last):
    x = tied(3, 32, 99, 80, channels_last=channels_last) * 1.1
    weights, before, results = torch.randn(9), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(output_and_gradients(x, weights, STEM, "numba"))
    finally:
        torch.set_num_threads(before)
    with ThreadPoolExecutor(4) as pool:
        results += pool.map(lambda _: output_and_gradients(x, weights, STEM, "numba"), range(8))
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


@FORMATS
@pytest.mark.parametrize("channels", [3, 6])
def test_new_batches_and_sizes_compile_nothing(channels, channels_last):
    def run(batch, height, width):
        x = tied(batch, channels, height, width, channels_last=channels_last)
        output_and_gradients(x, torch.randn(9), STEM, "numba")
        output_and_gradients(x, torch.randn(9), whole_map((height, width)), "numba")

    run(2, 21, 21)
    compiled = regions.routine.cache_info().currsize
    for shape in [(1, 21, 21), (16, 21, 21), (37, 21, 21), (2, 32, 48), (1, 97, 130), (3, 18, 19)]:
        run(*shape)
    assert regions.routine.cache_info().currsize == compiled


def test_backward_keeps_only_the_input_and_the_weights():
    x, weights = torch.randn(2, 3, 8, 8, requires_grad=True), torch.randn(9)
    out = rank_pool(x, weights, STEM, "numba")
    saved = out.grad_fn.saved_tensors
    assert [tensor.data_ptr() for tensor in saved] == [x.data_ptr(), weights.data_ptr()]


class Pooled(torch.utils.data.Dataset):
    x = torch.arange(2**18, dtype=torch.float32).view(16, 128, 128)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return rank_pool(self.x, torch.eye(4)[0], make_window(2, 2), "numba")


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_forked_loader_workers_after_use_in_the_parent():
    expected = Pooled()[0]
    loader = torch.utils.data.DataLoader(
        Pooled(), None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert [torch.equal(item, expected) for item in loader] == [True, True]


def test_a_plain_cpu_with_nowhere_to_cache_and_the_jit_switched_off(tmp_path):
    script = """
        import sys
        import torch
        from rankpool.ops import make_window, rank_pool
        assert not {"numba", "triton"} & set(sys.modules)
        cases = (torch.float32, (2, 9, 7, 7), 4), (torch.half, (1, 3, 4, 50), 2)
        for dtype, shape, kernel in cases:
            x = torch.randn(shape).relu().to(dtype).requires_grad_()
            weights = torch.randn(kernel**2, requires_grad=True)
            window = make_window(2, kernel, 2)
            outs = [rank_pool(x, weights, window, name) for name in ("numba", "reference")]
            results = [(y, *torch.autograd.grad(y.sum(), (x, weights))) for y in outs]
            torch.testing.assert_close(*results, rtol=2e-3, atol=2e-3)
        x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.half).view(1, -1)
        out = rank_pool(x, torch.tensor([1.5]), make_window(1, 1))
        torch.testing.assert_close(out, (x.float() * 1.5).half(), rtol=0, atol=0, equal_nan=True)
    """
    (tmp_path / "file").touch()
    environment = {
        "NUMBA_DISABLE_JIT": "1",
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    command = [sys.executable, "-c", textwrap.dedent(script)]
    subprocess.run(command, env=os.environ | environment, check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("last_bits", [1, 3, 40])
def test_large_windows_rank_values_that_differ_in_their_last_bits(dtype, last_bits):
    signs = torch.randn(2, 16, 8, 8).sign().to(dtype)
    steps = torch.randint(last_bits, signs.shape) * torch.finfo(dtype).eps
    x = (signs * (1 + steps) * (torch.rand(signs.shape) < 0.7)).to(
        memory_format=torch.channels_last
    )
    assert_matches_reference(x, torch.randn(16, dtype=dtype), make_window(2, 4))
