"""Fetches Chainer and ChainerCV at build time, and patches them for the wheel."""
