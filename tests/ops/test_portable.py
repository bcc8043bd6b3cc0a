import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rankpool.ops import portable, reference
from tests.ops.strategies import geometries, tied


@settings(max_examples=80)
@given(geometries(), st.sampled_from([0, math.inf, -math.inf, math.nan]), st.booleans())
def test_values_are_the_definitions(geometry, special, per_channel):
    torch.manual_seed(0)
    window, size = geometry
    x = tied(2, 3, *size)
    x[x == 2] = special
    weights = torch.randn(3, window.cells).relu()
    arguments = x, weights if per_channel else weights[0], window
    expected = reference.rank_pool(*arguments)
    torch.testing.assert_close(portable.rank_pool(*arguments), expected, equal_nan=True)
