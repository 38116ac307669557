"""Performs one training step."""
