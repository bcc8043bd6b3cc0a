"""Replacing the pooling of an existing model."""
