"""The interpreter accepts code that the compiler rejects, so these tests compile for real GPUs."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.ops.triton_compiler import compile_call, repeated_launches

pytest.importorskip("triton")

LARGE = (256, 64, 112, 112)
SMALLEST_SHARED_MEMORY = 48 * 1024


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
            worker.submit(int).result()  # starts the process, with this environment
        yield worker


@pytest.fixture
def compiled(worker):
    return lambda *args, **options: worker.submit(compile_call, *args, **options).result()


@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        (LARGE, (3, 2, 1), {"architecture": 80}),
        (LARGE, (2, 1, 1), {"channels_last": True, "per_channel": True, "dtype": torch.float16}),
        ((8, 3, 999), (3, 2, 1, 2), {"per_channel": True, "dtype": torch.float64}),
        ((8, 3, 999), (1,), {"architecture": 80, "channels_last": True}),
        ((4096, 64, 16, 28, 28), (2,), {"dtype": torch.bfloat16}),
        (LARGE, (5, 1, 2), {"architecture": 80, "dtype": torch.bfloat16}),
        (LARGE, (2,), {"architecture": 75, "ordered": True}),
        ((4096, 64, 112, 112), (6, 2, 3), {"channels_last": True, "per_channel": True}),
        ((8, 64, 7, 7), (7,), {"architecture": 80, "dtype": torch.float64}),
        ((8, 64, 56, 56), (56,), {}),
    ],
    ids=str,
)
def test_kernels_compile_without_atomics(compiled, shape, window, options):
    forward, backward = compiled(shape, window, **options)
    for kernel in (forward, backward):
        assert f".target sm_{options.get('architecture', 90)}" in kernel.ptx
        assert not re.search(r"\s(atom|red)\.", kernel.ptx)
        assert kernel.shared_bytes <= SMALLEST_SHARED_MEMORY


def test_2x2_moves_its_data_in_vectors(compiled):
    for kernel in compiled(LARGE, (2,), channels_last=True):
        assert "ld.global.v4.b32" in kernel.ptx
        assert "st.global.v4.b32" in kernel.ptx
    _, backward = compiled(LARGE, (2,))
    assert "st.global.v2.b32" in backward.ptx


@pytest.mark.parametrize("window", [(2,), (5, 1, 2)], ids=str)
def test_new_batch_and_image_sizes_do_not_compile_again(compiled, window):
    shapes = [(1, 1, 16, 32), (2, 3, 17, 18), (16, 64, 224, 224), (7, 5, 31, 100)]
    assert len({kernel.key for shape in shapes for kernel in compiled(shape, window)}) == 2


def test_global_windows_compile_once_per_power_of_two(compiled):
    sizes = [(7, 7), (8, 8), (1, 48), (16, 3), (5, 7)]
    assert len({kernel.key for size in sizes for kernel in compiled((4, 8, *size), (size,))}) == 2


def test_a_repeated_launch_skips_binding_but_not_alignment(worker):
    grids, binaries, arguments, bindings = zip(
        *worker.submit(repeated_launches).result(), strict=True
    )
    assert bindings == (1, 1, 2, 2)
    assert binaries[0] == binaries[1] == binaries[3] != binaries[2]
    assert [first for first, *_ in arguments] == [0, 4, 1, 8]
    assert all(grid == grids[0] for grid in grids)
    assert all(rest == arguments[0][1:] for _, *rest in arguments)
