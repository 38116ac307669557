"""Turns a dataset into training batches."""
