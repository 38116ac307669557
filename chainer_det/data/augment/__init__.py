"""Augments an image together with its objects and its mask."""
