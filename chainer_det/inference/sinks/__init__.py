"""Sinks take the results of `predict` one by one, and write them as they come."""
