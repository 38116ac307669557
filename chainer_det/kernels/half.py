"""Convolutions and linear layers in float16, while weights and all else stay in float32."""

import contextlib
from collections.abc import Iterator
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer.functions.connection import convolution_2d, linear

_NODES = (convolution_2d.Convolution2DFunction, linear.LinearFunction)


@contextlib.contextmanager
def half_precision() -> Iterator[None]:
    """The casts become part of the graph, so the backward pass is in float16 too."""
    for node in _NODES:
        node.apply = _apply_in_half
    try:
        yield
    finally:
        for node in _NODES:
            del node.apply


def _apply_in_half(node: chainer.FunctionNode, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if inputs[0].dtype != np.float32:
        return chainer.FunctionNode.apply(node, inputs)
    (y,) = chainer.FunctionNode.apply(node, [F.cast(x, np.float16) for x in inputs])
    return (F.cast(y, np.float32),)
