"""The rank-pooling operator: its geometry, its definition and its fused kernels."""

from rankpool.ops.dispatch import rank_pool
from rankpool.ops.fused import default_backend
from rankpool.ops.geometry import Window, make_window
from rankpool.ops.stretch import median_weights

__all__ = ["Window", "default_backend", "make_window", "median_weights", "rank_pool"]
