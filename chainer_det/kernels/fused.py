"""A convolution, a frozen batch norm, a shortcut and ReLU in one pass over the output."""

import chainer
import chainer.links as L
import numpy as np
from chainer import Variable
from chainer.functions.activation.relu import ReLUGrad2
from chainer.functions.connection.convolution_2d import Convolution2DFunction

from chainer_det.kernels.cpu import convolution
from chainer_det.kernels.cpu.arrays import to_nchw, to_nhwc
from chainer_det.kernels.cpu.finishing import Finish
from chainer_det.kernels.cpu.replacements.supported import supported
from chainer_det.kernels.frozen_batch_norm import scale_channels
from chainer_det.kernels.plug import Variables, may_fuse
from chainer_det.kernels.window import window_of
from chainer_det.structures.boxes import Array


def can_fuse(x: Variable | Array, conv: L.Convolution2D, norm: L.BatchNormalization) -> bool:
    """For a `norm` that uses its stored statistics, and a `conv` without bias or groups."""
    learns = chainer.config.enable_backprop and (
        norm.gamma.requires_grad or norm.beta.requires_grad
    )
    if learns or conv.local_link_hooks or norm.local_link_hooks or not may_fuse():
        return False
    return supported(chainer.as_array(x), conv.W.array) and x.shape[1] == conv.W.shape[1]


def fused_layer(
    x: Variable | Array,
    W: Variable,
    conv: L.Convolution2D,
    norm: L.BatchNormalization,
    shortcut: Variable | None,
    relu: bool,
) -> Variable:
    """`relu(norm(conv(x)) + shortcut)`, where `conv` has the filters `W`."""
    scale = norm.gamma.array / np.sqrt(norm.avg_var + norm.eps)
    finish = Finish(scale, norm.beta.array - norm.avg_mean * scale, relu=relu)
    return FusedLayer(conv, finish).apply((x, W) if shortcut is None else (x, W, shortcut))[0]


class FusedLayer(Convolution2DFunction):
    def __init__(self, conv: L.Convolution2D, finish: Finish) -> None:
        super().__init__(conv.stride, conv.pad, dilate=conv.dilate)
        self._finish = finish

    def check_type_forward(self, in_types: object) -> None:
        """`can_fuse` has done that."""

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        x, W, *shortcut = inputs
        self.retain_inputs((0, 1))
        self.retain_outputs((0,) if self._finish.relu else ())
        window, out_size = window_of(self, W.shape[2:]), self._get_out_size(x.shape, W.shape)
        if shortcut and shortcut[0].shape != (len(x), len(W), *out_size):
            raise ValueError(f"the shortcut's shape, {shortcut[0].shape}, is not the output's")
        finish = self._finish._replace(residual=to_nhwc(shortcut[0]) if shortcut else None)
        return (to_nchw(convolution.convolve(to_nhwc(x), W, finish, window, out_size)),)

    def backward(self, indexes: tuple[int, ...], grads: Variables) -> Variables:
        (gy,) = grads
        if self._finish.relu:
            (gy,) = ReLUGrad2(self.get_retained_outputs()[0].array).apply((gy,))
        of_convolution = tuple(index for index in indexes if index < 2)
        found = super().backward(of_convolution, (scale_channels(gy, self._finish.scale),))
        return (*found, gy) if 2 in indexes else tuple(found)
