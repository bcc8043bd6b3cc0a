"""Comparing arms over seeds: planning the runs, executing them, and reporting the result."""
