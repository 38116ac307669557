"""Defines what a model can answer about an image, with one file for each task."""
