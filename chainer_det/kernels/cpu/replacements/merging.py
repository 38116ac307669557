"""Functions that add or join feature maps, and the sum that gives a bias its gradient."""

import itertools

import numpy as np
from chainer import Variable
from chainer.functions.array.concat import Concat
from chainer.functions.array.split_axis import SplitAxis
from chainer.functions.math.basic_math import Add, MultiAdd
from chainer.functions.math.sum import Sum

from chainer_det.kernels.cpu import channels, elementwise
from chainer_det.kernels.cpu.arrays import to_nchw, to_nhwc
from chainer_det.kernels.cpu.replacements.supported import (
    ALL_BUT_CHANNELS,
    Inputs,
    Outputs,
    supported,
)
from chainer_det.kernels.recording import computed


def add(node: Add | MultiAdd, inputs: Inputs) -> Outputs:
    if len(inputs) != 2 or not supported(*inputs) or inputs[0].shape != inputs[1].shape:
        return NotImplemented
    return (computed(elementwise.add, *inputs),)


def channel_sum(node: Sum, inputs: Inputs) -> Outputs:
    (x,) = inputs
    if node.axis != ALL_BUT_CHANNELS or node.keepdims or x.ndim != 4 or not supported(x):
        return NotImplemented
    return (computed(lambda x: channels.sums(to_nhwc(x)).astype(np.float32), x),)


def concat_channels(node: Concat, inputs: Inputs) -> Outputs:
    if node.axis not in (1, -3) or not supported(*inputs):
        return NotImplemented
    if any(x.ndim != 4 for x in inputs) or all(x.flags.c_contiguous for x in inputs):
        return NotImplemented
    return (to_nchw(channels.concatenate([to_nhwc(x) for x in inputs])),)


def concat_gradient(
    node: Concat, indexes: tuple[int, ...], grads: tuple[Variable]
) -> tuple[Variable, ...]:
    """Returns views, on any device. Chainer's own holds the bounds in an array, unfit to record."""
    bounds = list(itertools.accumulate(x.shape[node.axis] for x in node.inputs[:-1]))
    return SplitAxis(bounds, node.axis).apply(grads) if bounds else grads
