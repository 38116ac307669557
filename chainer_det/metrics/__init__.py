"""Scores from plain arrays."""
