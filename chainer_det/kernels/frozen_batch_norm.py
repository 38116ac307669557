"""Batch norm of which nothing learns. Its backward pass needs no input, so it keeps none."""

import functools
from types import NotImplementedType
from typing import TypeAlias

import chainer
import numpy as np
from chainer import Variable
from chainer.functions.normalization.batch_normalization import FixedBatchNormalization
from chainer.types import NdArray

from chainer_det.kernels.cpu import channels, norm_terms
from chainer_det.kernels.cpu.arrays import to_nchw, to_nhwc
from chainer_det.kernels.cpu.replacements.supported import supported
from chainer_det.kernels.gpu import channels as gpu_channels
from chainer_det.kernels.gpu.layers import fixed_batch_norm_gradient
from chainer_det.kernels.recording import computed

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
        return FrozenNormGrad(gamma, var, self.eps).apply(grads)


class FrozenNormGrad(chainer.FunctionNode):
    """The gradient of the input. With `y`, the output of a ReLU that follows, that of both."""

    def __init__(self, gamma: NdArray, var: NdArray, eps: float, y: NdArray | None = None) -> None:
        self._terms = (gamma, var, eps, y)

    def forward(self, inputs: tuple[NdArray]) -> tuple[NdArray]:
        (gy,), (gamma, var, eps, y) = inputs, self._terms
        if gpu_channels.can_take(gy):
            return (computed(gpu_channels.frozen_gradient(gy.shape, eps), gy, y, gamma, var),)
        return (computed(functools.partial(_input_gradient, eps), gy, y, gamma, var),)

    def backward(self, indexes: tuple[int, ...], grads: tuple[Variable]) -> tuple[Variable]:
        return FrozenNormGrad(*self._terms).apply(grads)


def _input_gradient(
    eps: float, gy: NdArray, y: NdArray | None, gamma: NdArray, var: NdArray
) -> NdArray:
    if not isinstance(gy, np.ndarray) and gy.itemsize <= 4 and y is None:
        return fixed_batch_norm_gradient(gy, gamma, var, eps)
    if supported(gy, y):
        folded, gate = np.empty((2, len(gamma)), np.float32), None if y is None else to_nhwc(y)
        norm_terms.of_stored(gamma, gamma, gamma, var, float(eps), folded)
        return to_nchw(channels.scale(to_nhwc(gy), folded[0], gate))
    scale = gamma * (1 / chainer.backend.get_array_module(gy).sqrt(var + eps))
    gx = gy * scale[:, None, None].astype(gy.dtype)
    return gx if y is None else gx * (y > 0)
