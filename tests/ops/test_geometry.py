import itertools

import pytest
import torch
import torch.nn.functional as F

from rankpool.errors import InputError
from rankpool.ops.geometry import check_input, is_channels_last, make_window, real_mask, unfold

AXES = list(itertools.product(range(1, 8), range(1, 5), range(1, 5), range(3), (1, 2, 3), (0, 1)))


def test_accepts_and_sizes_what_torch_does():
    for size, kernel, stride, padding, dilation, ceil_mode in AXES:
        arguments = (1, kernel), (1, stride), (0, padding), (1, dilation), bool(ceil_mode)
        try:
            expected = F.max_pool2d(torch.ones(1, 1, 1, size), *arguments).shape[2:]
        except RuntimeError:
            with pytest.raises(InputError):
                make_window(2, *arguments).output_size((1, size))
        else:
            assert make_window(2, *arguments).output_size((1, size)) == expected


def test_cell_counts_are_those_of_the_mask():
    for size, *arguments in AXES:
        try:
            window = make_window(1, *arguments)
            counts = window.cell_counts([size * 3])
        except InputError:
            continue
        assert list(counts) == real_mask(torch.ones(size * 3), window).sum(-1).unique().tolist()


def test_unfold_lists_cells_in_row_major_order():
    cells = unfold(torch.arange(9.0).view(3, 3), make_window(2, 2, ceil_mode=True), fill=-1)
    assert cells.tolist() == [[[0, 1, 3, 4], [2, -1, 5, -1]], [[6, 7, -1, -1], [8, -1, -1, -1]]]


def test_arguments_are_spelled_out():
    assert make_window(2, [3], (), 1) == ((3, 3), (3, 3), (1, 1), (1, 1), False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernel_size": 0}, "kernel_size must be at least 1"),
        ({"kernel_size": 2.0}, "kernel_size must be an integer"),
        ({"kernel_size": True}, "kernel_size must be an integer"),
        ({"kernel_size": (2, 2, 2)}, "or 2 of them"),
        ({"kernel_size": 2, "stride": 0}, "stride must be at least 1"),
        ({"kernel_size": 2, "padding": -1}, "padding must be at least 0"),
        ({"kernel_size": 3, "padding": 2}, "at most half"),
        ({"kernel_size": 2, "dilation": 0}, "dilation must be at least 1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        make_window(2, **arguments)


@pytest.mark.parametrize("shape", [(4, 4), (1, 1, 1, 4, 4), (1, 0, 4, 4), (1, 1, 0, 4), (0, 4, 4)])
def test_bad_shapes_are_refused(shape):
    with pytest.raises(InputError, match="shape"):
        check_input(torch.ones(shape), 2)


def test_memory_format_survives_slicing():
    x = torch.ones(2, 6, 8, 8)
    last = x.contiguous(memory_format=torch.channels_last)
    assert is_channels_last(last)
    assert is_channels_last(last[:, :3, 1:, ::2])
    assert not is_channels_last(x[:, :3, 1:, ::2])
    assert not is_channels_last(x[:, :1].expand_as(x))
