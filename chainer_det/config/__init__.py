"""YAML to a checked tree, and from there to objects. Knows nothing of Chainer."""
