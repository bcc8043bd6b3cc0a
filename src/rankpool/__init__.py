"""Adaptive Weighted Pooling for PyTorch.

Names load on first use, so that `rankpool --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankpool import functional
    from rankpool.pooling import (
        AWPool,
        AWPool1d,
        AWPool2d,
        AWPool3d,
        GlobalAWPool2d,
        ImportancePool2d,
        create_pool,
        importance_pool2d,
        learned_values,
        list_pools,
        named_pools,
        parameter_groups,
        register_pool,
        share_weights,
        swap_pooling,
    )
    from rankpool.runs.loading import load_run

__all__ = [
    "AWPool",
    "AWPool1d",
    "AWPool2d",
    "AWPool3d",
    "GlobalAWPool2d",
    "ImportancePool2d",
    "create_pool",
    "functional",
    "importance_pool2d",
    "learned_values",
    "list_pools",
    "load_run",
    "named_pools",
    "parameter_groups",
    "register_pool",
    "share_weights",
    "swap_pooling",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name == "functional":
        return import_module("rankpool.functional")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "rankpool.runs.loading" if name == "load_run" else "rankpool.pooling"
    return getattr(import_module(home), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
