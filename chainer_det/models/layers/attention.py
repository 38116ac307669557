"""Computes multi-head attention for inference, on arrays and as ONNX nodes."""

import chainer
import numpy as np

from chainer_det.kernels.cpu.pool import parallel_for
from chainer_det.onnx.graph import Graph, Value
from chainer_det.runtime.threads import serial_blas
from chainer_det.structures.boxes import Array

_LOWEST_LOGIT = np.float32(-30)  # Lower ones give denormal numbers, which are many times slower.


class Attention(chainer.FunctionNode):
    """Mixes the rows of `value` for each row of `query`. All three inputs are (tokens, width)."""

    def __init__(self, head_width: int) -> None:
        self._head_width, self._scale = head_width, np.float32(head_width**-0.5)

    def forward(self, inputs: tuple[Array, Array, Array]) -> tuple[Array]:
        query, key, value = inputs
        xp = chainer.backend.get_array_module(query)
        mixed, starts = xp.empty_like(query), range(0, query.shape[1], self._head_width)

        def mix(first: int, stop: int) -> None:
            for start in starts[first:stop]:  # One head at a time stays in the cache.
                head = np.s_[:, start : start + self._head_width]
                weights = (query[head] * self._scale) @ key[head].T
                weights -= weights.max(axis=1, keepdims=True)
                xp.exp(xp.maximum(weights, _LOWEST_LOGIT, out=weights), out=weights)
                mixed[head] = weights @ value[head] / weights.sum(axis=1, keepdims=True)

        with serial_blas():  # On a GPU, the calling thread does all the heads.
            parallel_for(len(starts), mix, 1 if xp is np else len(starts))
        return (mixed,)

    def to_onnx(self, g: Graph, query: Value, key: Value, value: Value) -> Value:
        def heads(x: Value, *order: int) -> Value:
            return g.Transpose(g.Reshape(x, [0, -1, self._head_width]), perm=order)

        weights = g.Softmax(g.MatMul(heads(query, 1, 0, 2) * self._scale, heads(key, 1, 2, 0)))
        return g.Transpose(g.MatMul(weights, heads(value, 1, 0, 2)), perm=[1, 0, 2]).reshape(0, -1)
