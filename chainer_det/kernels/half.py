"""Feature maps and the products of layers in float16. Weights and all else stay in float32.

A map stays in float16 from a convolution through the functions that commonly follow one. Any other
function gets it in float32, so heads and losses need no care.
"""

import contextlib
import functools
from collections.abc import Callable

import chainer.functions as F
import numpy as np
from chainer import FunctionNode, Variable
from chainer.functions.activation.leaky_relu import LeakyReLU
from chainer.functions.activation.relu import ReLU
from chainer.functions.array.cast import Cast
from chainer.functions.array.concat import Concat
from chainer.functions.connection import convolution_2d, linear
from chainer.functions.math.basic_math import Add, MultiAdd
from chainer.functions.normalization.batch_normalization import (
    BatchNormalization,
    FixedBatchNormalization,
)
from chainer.functions.pooling.max_pooling_nd import MaxPoolingND
from chainer.functions.pooling.unpooling_2d import Unpooling2D
from chainer.types import NdArray

from chainer_det.kernels.plug import Apply, NodeInputs, Variables, wrapping_functions

# From the gradient of a layer's output to the scale that it gets while it is in float16.
ChooseScale = Callable[[NdArray], float]
# Called with each layer's node and its float32 inputs, before the node is applied.
Scaler = Callable[[FunctionNode, NodeInputs], ChooseScale]

_NODES = (convolution_2d.Convolution2DFunction, linear.LinearFunction)
# These are as exact in float16 as their inputs. Batch norm computes in its parameters' type.
_KEEP_HALF = (ReLU, LeakyReLU, MaxPoolingND, Unpooling2D, Add, MultiAdd, Concat)
_BATCH_NORMS = (BatchNormalization, FixedBatchNormalization)


def half_precision(scaler: Scaler | None = None) -> contextlib.AbstractContextManager[None]:
    """For the calling thread. The casts join the graph, so the backward pass is in float16 too.

    With a `scaler`, maps return to float32 after each layer, since that is where scales change.
    """
    wrapper = functools.partial(_apply_scaled, scaler) if scaler else apply_in_half
    return wrapping_functions(wrapper)


def apply_in_half(apply: Apply, node: FunctionNode, inputs: NodeInputs) -> Variables:
    if isinstance(node, _NODES) and inputs[1].dtype == np.float32:
        (y,) = apply(node, [_cast(apply, x, np.float16) for x in inputs])
        return (y if y.ndim == 4 else _cast(apply, y, np.float32),)
    is_half = [getattr(x, "dtype", None) == np.float16 for x in inputs]
    if isinstance(node, _BATCH_NORMS) or (isinstance(node, _NODES + _KEEP_HALF) and all(is_half)):
        return apply(node, inputs)
    return apply(node, [_cast(apply, x, np.float32) if h else x for x, h in zip(inputs, is_half)])


def _cast(apply: Apply, x: Variable | NdArray, dtype: type) -> Variable:
    return x if x.dtype == dtype else apply(Cast(dtype), (x,))[0]


def _apply_scaled(
    scaler: Scaler, apply: Apply, node: FunctionNode, inputs: NodeInputs
) -> Variables:
    if not isinstance(node, _NODES) or inputs[0].dtype != np.float32:
        return apply(node, inputs)
    gradients = _ScaledGradients(scaler(node, inputs))
    (y,) = apply(node, [_Cast(np.float16, gradients.to_single).apply((x,))[0] for x in inputs])
    return _Cast(np.float32, gradients.to_half).apply((y,))


class _ScaledGradients:
    """One layer's backward pass. Scaling and unscaling are in float32, so no scale leaves it."""

    def __init__(self, choose: ChooseScale) -> None:
        self._choose, self._scale = choose, 1.0

    def to_half(self, gradient: Variable) -> Variable:
        self._scale = self._choose(gradient.array)
        return F.cast(gradient * self._scale, np.float16)

    def to_single(self, gradient: Variable) -> Variable:
        return F.cast(gradient, np.float32) * (1 / self._scale)


class _Cast(FunctionNode):
    def __init__(self, dtype: type, cast_back: Callable[[Variable], Variable]) -> None:
        self._dtype, self._cast_back = dtype, cast_back

    def forward(self, inputs: tuple[NdArray]) -> tuple[NdArray]:
        return (inputs[0].astype(self._dtype),)

    def backward(self, indexes: tuple[int], gradients: Variables) -> Variables:
        return (self._cast_back(gradients[0]),)
