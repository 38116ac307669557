"""Loads a finished run, and predicts, tracks and exports with it."""
