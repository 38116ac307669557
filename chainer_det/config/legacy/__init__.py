"""Translates the YAML of older Chainer trainers into a native config."""
