"""Turns YAML into a checked tree, and that tree into objects. It does not import Chainer."""
