"""Parses what several readers share: XML, JSON, rows, numbers and file names."""
