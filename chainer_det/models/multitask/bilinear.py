"""Resizes bilinearly with two matrix products. On a CPU, Chainer's own way is far slower."""

import functools

import chainer
import numpy as np
from chainer import Variable

from chainer_det.kernels.replay import constant
from chainer_det.onnx.graph import Graph, Value
from chainer_det.structures.boxes import Array, Size


def resize(x: Variable, size: Size) -> Variable:
    """Compute `F.resize_images(x, size, align_corners=False)`."""
    if x.shape[2:] == size:
        return x
    rows, columns = map(constant, map(_weights, x.shape[2:], size))
    return _Products(rows, columns).apply((x,))[0]


@functools.lru_cache(maxsize=64)
def _weights(old: int, new: int) -> Array:
    """Return a (new, old) matrix that says how much each new cell takes from each old one."""
    centres = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
    return (1 - np.abs(centres[:, None] - np.arange(old))).clip(0).astype(np.float32)


class _Products(chainer.FunctionNode):
    """Computes `rows @ plane @ columns.T` for each plane of a batch."""

    def __init__(self, rows: Array, columns: Array) -> None:
        self._rows, self._columns = rows, columns

    def forward(self, inputs: tuple[Array]) -> tuple[Array]:
        (x,) = inputs
        xp = chainer.backend.get_array_module(x)
        rows, columns = xp.asarray(self._rows, x.dtype), xp.asarray(self._columns, x.dtype)
        return (xp.matmul(rows, xp.matmul(xp.ascontiguousarray(x), columns.T)),)

    def backward(self, indexes: tuple[int], gradients: tuple[Variable]) -> tuple[Variable]:
        return _Products(self._rows.T, self._columns.T).apply(gradients)

    def to_onnx(self, g: Graph, x: Value) -> Value:
        shape = g.Concat(g.Shape(x, end=2), [len(self._rows), len(self._columns)], axis=0)
        return g.Resize(x, None, None, shape, mode="linear")
