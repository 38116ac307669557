"""Activations and their gradients."""

from chainer.functions.activation.leaky_relu import LeakyReLU, _LeakyReLUGrad
from chainer.functions.activation.relu import ReLU, ReLUGrad2
from chainer.functions.activation.sigmoid import Sigmoid, SigmoidGrad

from chainer_det.kernels.cpu import elementwise
from chainer_det.kernels.cpu.arrays import is_channels_last
from chainer_det.kernels.cpu.replacements.supported import Inputs, Outputs, supported
from chainer_det.kernels.recording import computed
from chainer_det.structures.boxes import Array


def relu(node: ReLU, inputs: Inputs) -> Outputs:
    if not supported(*inputs):
        return NotImplemented
    node.retain_outputs((0,))
    return (computed(elementwise.relu, *inputs),)


def relu_gradient(node: ReLUGrad2, inputs: Inputs) -> Outputs:
    if not supported(node.b, *inputs):
        return NotImplemented
    return (computed(elementwise.relu_gradient, node.b, *inputs),)


def leaky_relu(node: LeakyReLU, inputs: Inputs) -> Outputs:
    (x,) = inputs
    if node.slope < 0 or not supported(x):
        return NotImplemented
    node.retain_outputs((0,))
    return (elementwise.scale_where_not_positive(x, x, node.slope),)


def leaky_relu_gradient(node: _LeakyReLUGrad, inputs: Inputs) -> Outputs:
    (gy,) = inputs
    if not supported(node.cond, gy):
        return NotImplemented
    return (elementwise.scale_where_not_positive(gy, node.cond, node.slope),)


def sigmoid(node: Sigmoid, inputs: Inputs) -> Outputs:
    if not supported(*inputs) or not _share_a_dense_layout(*inputs):
        return NotImplemented
    node.retain_outputs((0,))
    node._use_cudnn = False
    return (elementwise.sigmoid(*inputs),)


def sigmoid_gradient(node: SigmoidGrad, inputs: Inputs) -> Outputs:
    if not supported(*inputs) or not _share_a_dense_layout(*inputs):
        return NotImplemented
    node.retain_inputs((0, 1))
    return (elementwise.sigmoid_gradient(*inputs),)


def _share_a_dense_layout(*arrays: Array) -> bool:
    """If so, our result lies in memory as Chainer's would, and a loss sums it in the same order."""
    return all(a.flags.c_contiguous for a in arrays) or all(map(is_channels_last, arrays))
