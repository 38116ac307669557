"""Writes the log, shows it, and copies it to experiment trackers."""
