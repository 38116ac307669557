"""Builds the objects that a checked config describes. Read `trainer.py` first."""
