"""Doing a study's runs: here, in worker processes or on a cluster."""
