"""Pooling layers, their registry, and swapping them into a model."""

from rankpool.pooling import standard
from rankpool.pooling.awp import (
    AWPool,
    AWPool1d,
    AWPool2d,
    AWPool3d,
    GlobalAWPool2d,
    share_weights,
)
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
    "accepts_option",
    "create_pool",
    "is_global",
    "learned_values",
    "list_pools",
    "load_plugins",
    "named_pools",
    "parameter_groups",
    "register_pool",
    "share_weights",
    "standard",
    "swap_pooling",
]
