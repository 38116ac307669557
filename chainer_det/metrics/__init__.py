"""Scores detections against annotations. It knows neither models nor datasets."""
