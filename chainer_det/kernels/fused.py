"""A convolution, a frozen batch norm, a shortcut and ReLU as one function.

On a CPU that is one pass over the output, and on a GPU one launch after the convolution.
"""

import functools

import chainer
import chainer.links as L
import numpy as np
from chainer import Variable
from chainer.functions.activation.relu import ReLUGrad2
from chainer.functions.connection.convolution_2d import Convolution2DFunction

from chainer_det.kernels.cpu import convolution, norm_terms
from chainer_det.kernels.cpu.arrays import to_nchw, to_nhwc
from chainer_det.kernels.cpu.finishing import Finish
from chainer_det.kernels.cpu.replacements.supported import supported
from chainer_det.kernels.frozen_batch_norm import FrozenNormGrad
from chainer_det.kernels.gpu import channels as gpu_channels
from chainer_det.kernels.plug import Variables, may_fuse
from chainer_det.kernels.recording import computed
from chainer_det.kernels.window import Window, window_of
from chainer_det.structures.boxes import Array, Pair


def can_fuse(x: Variable | Array, conv: L.Convolution2D, norm: L.BatchNormalization) -> bool:
    """For a `norm` that uses its stored statistics, and a `conv` without bias or groups."""
    learns = chainer.config.enable_backprop and (
        norm.gamma.requires_grad or norm.beta.requires_grad
    )
    if learns or conv._local_link_hooks or norm._local_link_hooks or not may_fuse():
        return False
    arrays = (chainer.as_array(x), conv.W.array, norm.avg_var)
    return (supported(*arrays) or gpu_channels.can_take(*arrays)) and x.shape[1] == conv.W.shape[1]


def fused_layer(
    x: Variable | Array,
    W: Variable,
    conv: L.Convolution2D,
    norm: L.BatchNormalization,
    shortcut: Variable | None,
    relu: bool,
) -> Variable:
    """`relu(norm(conv(x)) + shortcut)`, where `conv` has the filters `W`."""
    return FusedLayer(conv, norm, relu).apply((x, W) if shortcut is None else (x, W, shortcut))[0]


class FusedLayer(Convolution2DFunction):
    def __init__(self, conv: L.Convolution2D, norm: L.BatchNormalization, relu: bool) -> None:
        super().__init__(conv.stride, conv.pad, dilate=conv.dilate)
        self._gamma, self._beta, self._eps = norm.gamma.array, norm.beta.array, norm.eps
        self._mean, self._var, self._relu = norm.avg_mean, norm.avg_var, relu

    def check_type_forward(self, in_types: object) -> None:
        """`can_fuse` has done that."""

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        x, W, *rest = inputs
        self.retain_inputs((0, 1))
        self.retain_outputs((0,) if self._relu else ())
        self._input_layouts = (None, None)  # Chainer's code would take a third input for a bias.
        out_size, shortcut = self._get_out_size(x.shape, W.shape), rest[0] if rest else None
        if shortcut is not None and shortcut.shape != (len(x), len(W), *out_size):
            raise ValueError(f"the shortcut's shape, {shortcut.shape}, is not the output's")
        terms = (self._gamma, self._beta, self._mean, self._var)
        if isinstance(x, np.ndarray):
            settings = (window_of(self, W.shape[2:]), out_size, self._eps, self._relu)
            return (computed(functools.partial(_on_cpu, *settings), x, W, shortcut, *terms),)
        (y,) = self.forward_gpu((x, W))
        return (
            computed(gpu_channels.finishing(y.shape, self._eps, self._relu), y, shortcut, *terms),
        )

    def backward(self, indexes: tuple[int, ...], grads: Variables) -> Variables:
        (gy,), y = grads, self.get_retained_outputs()[0].array if self._relu else None
        if y is not None and 2 in indexes:
            (gy,), y = ReLUGrad2(y).apply((gy,)), None
        scaled = FrozenNormGrad(self._gamma, self._var, self._eps, y).apply((gy,))
        found = super().backward(tuple(index for index in indexes if index < 2), scaled)
        return (*found, gy) if 2 in indexes else tuple(found)


def _on_cpu(
    window: Window,
    out_size: Pair,
    eps: float,
    relu: bool,
    x: Array,
    W: Array,
    shortcut: Array | None,
    *terms: Array,
) -> Array:
    (gamma, beta, mean, var), folded = terms, np.empty((2, len(W)), np.float32)
    norm_terms.of_stored(gamma, beta, mean, var, float(eps), folded)
    finish = Finish(folded[0], folded[1], None if shortcut is None else to_nhwc(shortcut), relu)
    return to_nchw(convolution.convolve(to_nhwc(x), W, finish, window, out_size))
