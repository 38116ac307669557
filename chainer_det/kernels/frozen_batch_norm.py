"""Batch norm of which nothing learns. Its backward pass needs no input, so it keeps none."""

from types import NotImplementedType
from typing import TypeAlias

import chainer
import numpy as np
from chainer import Variable
from chainer.functions.normalization.batch_normalization import FixedBatchNormalization
from chainer.types import NdArray

from chainer_det.kernels.cpu import channels
from chainer_det.kernels.cpu.arrays import to_nchw, to_nhwc
from chainer_det.kernels.cpu.replacements.supported import supported
from chainer_det.kernels.gpu.layers import fixed_batch_norm_gradient

Operand: TypeAlias = Variable | NdArray


def fixed_batch_normalization(
    x: Operand,
    gamma: Operand,
    beta: Operand,
    mean: Operand,
    var: Operand,
    eps: float = 2e-5,
    axis: object = None,
) -> Variable | NotImplementedType:
    terms = (gamma, beta, mean, var)
    if not chainer.config.enable_backprop or axis is not None or (x.ndim, gamma.ndim) != (4, 1):
        return NotImplemented
    if any(getattr(term, "requires_grad", False) or term.dtype != np.float32 for term in terms):
        return NotImplemented
    return FrozenBatchNormalization(eps).apply((x, *terms))[0]


class FrozenBatchNormalization(FixedBatchNormalization):
    def forward(self, inputs: tuple[NdArray, ...]) -> tuple[NdArray]:
        outputs = super().forward(inputs)
        self.retain_inputs((1, 4))
        return outputs

    def backward(self, indexes: tuple[int, ...], grads: tuple[Variable]) -> tuple[Variable]:
        gamma, var = (variable.array for variable in self.get_retained_inputs())
        (gy,) = grads
        if not chainer.config.enable_backprop and gy.xp is not np and gy.array.itemsize <= 4:
            return (Variable(fixed_batch_norm_gradient(gy.array, gamma, var, self.eps)),)
        return (scale_channels(gy, gamma * (1 / gy.xp.sqrt(var + self.eps))),)


def scale_channels(gy: Variable, scale: NdArray) -> Variable:
    if chainer.config.enable_backprop or not supported(gy.array):
        return gy * scale[:, None, None]
    zeros = np.zeros_like(scale)
    return Variable(to_nchw(channels.rescale(to_nhwc(gy.array), zeros, scale, zeros)))
