"""Checking and mending a dataset before training."""
