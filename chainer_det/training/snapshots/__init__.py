"""Saves a trainer, and resumes it."""
