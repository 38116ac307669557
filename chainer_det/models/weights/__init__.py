"""Reads, writes and imports weights."""
