"""Finds which format and which splits lie at a path, and writes the config's nodes for them."""
