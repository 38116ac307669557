"""Shadows setuptools while pip downloads the upstream sdists."""
