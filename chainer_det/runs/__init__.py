"""Describes what a training leaves on disk, and opens it again."""
