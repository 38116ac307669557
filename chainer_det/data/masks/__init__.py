"""Reads masks from polygons, run lengths, label images and users' datasets."""
