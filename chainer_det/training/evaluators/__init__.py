"""Scores the model during a run."""
