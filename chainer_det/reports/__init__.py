"""Checks a config, scores a finished run, and reports on it."""
