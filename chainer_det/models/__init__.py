"""Detectors and their train chains."""
