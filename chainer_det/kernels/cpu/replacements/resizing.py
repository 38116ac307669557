"""Max pooling and upsampling, and their gradients."""

import numpy as np
from chainer.functions.pooling.max_pooling_nd import MaxPoolingND, MaxPoolingNDGrad
from chainer.functions.pooling.unpooling_2d import Unpooling2D, Unpooling2DGrad
from chainer.utils import get_conv_outsize

from chainer_det.kernels.cpu import pooling
from chainer_det.kernels.cpu.arrays import to_nchw, to_nhwc
from chainer_det.kernels.cpu.replacements.supported import Inputs, Outputs, supported
from chainer_det.kernels.window import Window
from chainer_det.structures.boxes import Array


def max_pooling(node: MaxPoolingND, inputs: Inputs) -> Outputs:
    (x,) = inputs
    if node.ndim != 2 or node.return_indices or not supported(x):
        return NotImplemented
    height, width = (
        get_conv_outsize(*axis, cover_all=node.cover_all)
        for axis in zip(x.shape[2:], node.ksize, node.stride, node.pad)
    )
    if min(height, width) < 1 or node.ksize[0] * node.ksize[1] > pooling.MAX_WINDOW:
        return NotImplemented
    y, argmax = pooling.max_pool(
        to_nhwc(x), Window(node.ksize, node.stride, node.pad), (height, width)
    )
    node._in_shape, node._in_dtype, node.indexes = x.shape, x.dtype, to_nchw(argmax)
    return (to_nchw(y),)


def max_pooling_gradient(node: MaxPoolingNDGrad, inputs: Inputs) -> Outputs:
    pool = node.func
    if pool.indexes.dtype != np.uint8 or not supported(*inputs):
        return NotImplemented
    window = Window(pool.ksize, pool.stride, pool.pad)
    gx = pooling.max_pool_gradient(
        to_nhwc(inputs[0]), to_nhwc(pool.indexes), window, pool._in_shape[2:]
    )
    return (to_nchw(gx),)


def upsample(node: Unpooling2D, x: Array) -> Outputs:
    if node.ph or node.pw or not supported(x):
        return NotImplemented
    return (to_nchw(pooling.upsample(to_nhwc(x), (int(node.kh), int(node.kw)))),)


def upsample_gradient(node: Unpooling2DGrad, gy: Array) -> Outputs:
    if node.ph or node.pw or not supported(gy):
        return NotImplemented
    return (to_nchw(pooling.upsample_gradient(to_nhwc(gy), (int(node.kh), int(node.kw)))),)
