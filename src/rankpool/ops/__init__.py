"""The rank-pooling operator: its geometry, its definition and its fused kernels."""

from rankpool.ops.dispatch import default_backend, rank_pool
from rankpool.ops.geometry import Window, make_window
from rankpool.ops.stretch import median_weights

__all__ = ["Window", "default_backend", "make_window", "median_weights", "rank_pool"]
