"""Checks and mends a dataset before training."""
