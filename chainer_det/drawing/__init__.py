"""Draws pictures and charts. It knows neither models nor datasets."""
