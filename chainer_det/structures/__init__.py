"""Defines the types that every other part passes around: boxes, objects and samples."""
