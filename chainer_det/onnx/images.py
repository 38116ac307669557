"""Turns an image into a network's input in ONNX, as `models/inputs.py` does in NumPy."""

import numpy as np

from chainer_det.onnx.graph import Graph, Operand, Value
from chainer_det.structures.boxes import Array, Size


def resized(g: Graph, image: Value, size: Operand) -> Value:
    """Resizes a CHW image to `size`, and returns it as a batch of one."""
    return g.Resize(image.expand(0), None, None, g.Concat([1, 3], size, axis=0), mode="linear")


def network_input(g: Graph, image: Value, size: Operand, mean: Array) -> Value:
    return resized(g, image, size) - np.asarray(mean, np.float32)


def fit_inside(g: Graph, size: Value, frame: Size) -> Value:
    sides = size.astype(np.float64)
    scale = g.ReduceMin(g.Div(np.array(frame, np.float64), sides))
    return g.Max(g.Round(sides * scale).astype(np.int64), 1)


def pad_to(g: Graph, x: Value, size: Value, padded: Operand) -> Value:
    """Adds zeros below and to the right of a batch of `size`."""
    return g.Pad(x, g.Concat([0] * 6, g.Sub(padded, size), axis=0))
