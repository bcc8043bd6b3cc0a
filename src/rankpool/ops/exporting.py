"""The operator that exported programs hold: the fused one, or plain ones on the way to ONNX.

The fused operator cannot carry the decomposition itself. Inductor refuses to call an operator that
has one whenever the environment variable CI is set.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from rankpool.ops import library, portable, reference
from rankpool.ops.fused import default_backend

_library = torch.library.Library("rankpool", "FRAGMENT")
_library.define(f"exported_rank_pool(Tensor x, Tensor weights, {library.SETTINGS}) -> Tensor")
pool = torch.ops.rankpool.exported_rank_pool.default


def in_plain_operators(x: Tensor, weights: Tensor, *settings: Any) -> Tensor:
    return portable.rank_pool(x, weights, library.window_of(settings))


def _pool(x: Tensor, weights: Tensor, *settings: Any) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        return in_plain_operators(x, weights, *settings)
    if (settings[-1] or default_backend(x.device)) == "reference":
        return reference.rank_pool(x, weights, library.window_of(settings))
    return library.pool(x, None, weights, *settings)


_library.impl(pool, _pool, "CompositeImplicitAutograd")
with suppress(AttributeError):  # a private table, without which an export may fix its sizes
    torch._decomp.register_decomposition(pool)(in_plain_operators)
    torch._decomp.register_decomposition(pool, type="meta")(_pool)
