"""Predicts a box's side as a distribution over evenly spaced values (Li et al., 2020).

The side is the distribution's mean. Its loss gives a sharper gradient than the overlap alone does.
"""

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainer_det.kernels.replay import constant
from chainer_det.onnx.graph import Graph, Value
from chainer_det.structures.boxes import Array


class Bins:
    def __init__(self, low: float, high: float, count: int) -> None:
        self.values = np.linspace(low, high, count, dtype=np.float32)

    def __len__(self) -> int:
        return len(self.values)

    def read(self, logits: Variable) -> tuple[Variable, Variable]:
        """Returns the (N, 4) sides and the (N, 4, bins) log probabilities of N boxes' logits."""
        logs = F.log_softmax(logits.reshape(-1, 4, len(self)), axis=2)
        return F.sum(F.exp(logs) * constant(logits.device.send(self.values)), axis=2), logs

    def read_in_onnx(self, g: Graph, logits: Value) -> Value:
        odds = g.Softmax(logits.reshape(-1, len(self)), axis=1)
        return g.MatMul(odds, self.values[:, None]).reshape(-1, 4)

    def wanted(self, sides: Array, weight: Array) -> Array:
        """Shares each box's weight among its (N, 4) sides, and each side's among two bins.

        The loss is minus the sum of the products with the log probabilities.
        """
        values = self.values
        gaps = abs(sides.clip(values[0], values[-1])[..., None] - values) / (values[1] - values[0])
        return ((1 - gaps).clip(0) * weight[:, None, None] / 4).astype(np.float32)
