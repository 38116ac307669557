"""Holds the updater, and the extensions and triggers of a run."""
