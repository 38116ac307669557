"""Holds the layers that several families use."""
