"""Pooling layers, their registry, and swapping them into a model."""

# Importing a family registers its methods.
from rankpool.pooling import adaptive, blends, blur, ranked, sampling, standard  # noqa: F401
from rankpool.pooling.awp import (
    AWPool,
    AWPool1d,
    AWPool2d,
    AWPool3d,
    GlobalAWPool2d,
    share_weights,
)
from rankpool.pooling.importance import ImportancePool2d, importance_pool2d
from rankpool.pooling.learned import learned_values, named_pools, parameter_groups
from rankpool.pooling.plugins import load_plugins
from rankpool.pooling.registry import (
    accepts_option,
    create_pool,
    is_global,
    list_pools,
    register_pool,
)
from rankpool.pooling.swap import swap_pooling

__all__ = [
    "AWPool",
    "AWPool1d",
    "AWPool2d",
    "AWPool3d",
    "GlobalAWPool2d",
    "ImportancePool2d",
    "accepts_option",
    "create_pool",
    "importance_pool2d",
    "is_global",
    "learned_values",
    "list_pools",
    "load_plugins",
    "named_pools",
    "parameter_groups",
    "register_pool",
    "share_weights",
    "swap_pooling",
]
