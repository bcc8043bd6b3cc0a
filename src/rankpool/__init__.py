"""Adaptive Weighted Pooling for PyTorch."""
