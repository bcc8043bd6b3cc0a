"""Pooling layers, their registry, and swapping them into a model."""

from rankpool.pooling.awp import AWPool, AWPool1d, AWPool2d, AWPool3d, GlobalAWPool2d, share_weights
from rankpool.pooling.learned import learned_values, named_pools, parameter_groups
from rankpool.pooling.methods.importance import ImportancePool2d, importance_pool2d
from rankpool.pooling.registry import (
    accepts_option,
    create_pool,
    is_global,
    list_pools,
    register_pool,
)
from rankpool.pooling.swap.replace import swap_pooling
