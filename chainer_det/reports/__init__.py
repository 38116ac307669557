"""Scoring a finished run, and its report."""
