"""Translators from the YAML of older Chainer trainers into the native tree."""
