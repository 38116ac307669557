"""Convolutions and linear layers, and their gradients."""

import functools
from collections.abc import Callable

import chainer
import numpy as np
from chainer.functions.connection.convolution_2d import Convolution2DFunction, Convolution2DGradW
from chainer.functions.connection.deconvolution_2d import Deconvolution2DFunction
from chainer.functions.connection.linear import LinearFunction, LinearGradData, LinearGradWeight

from chainer_det.kernels.cpu import convolution
from chainer_det.kernels.cpu.arrays import dense, matmul, to_nchw, to_nhwc
from chainer_det.kernels.cpu.finishing import Finish
from chainer_det.kernels.cpu.replacements.supported import (
    Inputs,
    Outputs,
    supported,
)
from chainer_det.kernels.recording import computed
from chainer_det.kernels.window import window_of
from chainer_det.runtime.threads import serial_blas
from chainer_det.structures.boxes import Array


def _on_host(*arrays: object) -> bool:
    return all(type(a) is Array for a in arrays)


def _float16_in_float32(method: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Sum float16 products in float32, as a GPU does. NumPy's own are a hundred times slower."""

    @functools.wraps(method)
    def run(node: chainer.FunctionNode, *arrays: Array | None) -> Outputs:
        if not all(a is None or (type(a) is Array and a.dtype == np.float16) for a in arrays):
            return method(node, *arrays)
        result = method(node, *(a if a is None else a.astype(np.float32) for a in arrays))
        return (result[0].astype(np.float16),) if isinstance(result, tuple) else result

    return run


@_float16_in_float32
def convolution_2d(node: Convolution2DFunction, x: Array, W: Array, b: Array | None) -> Outputs:
    if not supported(x, W, b):
        return NotImplemented
    window, out_size = window_of(node, W.shape[2:]), node._get_out_size(x.shape, W.shape)

    def run(x: Array, W: Array, b: Array | None) -> tuple[Array]:
        return (to_nchw(convolution.convolve(to_nhwc(x), W, Finish(bias=b), window, out_size)),)

    return computed(run, x, W, b)


@_float16_in_float32
def deconvolution_2d(node: Deconvolution2DFunction, x: Array, W: Array, b: Array | None) -> Outputs:
    if not supported(x, W, b):
        return NotImplemented
    window, size = window_of(node, W.shape[2:]), (node.outh, node.outw)

    def run(x: Array, W: Array, b: Array | None) -> tuple[Array]:
        y = convolution.input_gradient(to_nhwc(x), W, window, size)
        return (to_nchw(y if b is None else y + b),)

    return computed(run, x, W, b)


@_float16_in_float32
def convolution_2d_weight_gradient(node: Convolution2DGradW, x: Array, gy: Array) -> Outputs:
    if not supported(x, gy):
        return NotImplemented
    window = window_of(node, node.W_shape[2:])

    def run(x: Array, gy: Array) -> Array:
        return convolution.weight_gradient(to_nhwc(x), to_nhwc(gy), window)

    return (computed(run, x, gy, aside=True).astype(node.W_dtype, copy=False),)


@_float16_in_float32
def _product(node: chainer.FunctionNode, a: Array, b: Array) -> Outputs:
    if not supported(a, b):
        return NotImplemented
    node.retain_inputs((0, 1))
    node._config_use_ideep = chainer.config.use_ideep
    with serial_blas():
        return (matmul(a, b),)


def linear(node: LinearFunction, inputs: Inputs) -> Outputs:
    x, W, *bias = inputs
    if not _on_host(x, W) or chainer.config.schedule_func is not None:
        return NotImplemented
    result = _product(node, dense(x), dense(W).T)
    if bias and isinstance(result, tuple):
        np.add(result[0], bias[0], out=result[0])
    return result


def linear_input_gradient(node: LinearGradData, inputs: Inputs) -> Outputs:
    W, gy = inputs
    return _product(node, dense(gy), dense(W)) if _on_host(W, gy) else NotImplemented


def linear_weight_gradient(node: LinearGradWeight, inputs: Inputs) -> Outputs:
    x, gy = inputs
    if not _on_host(x, gy) or node._w_dtype != x.dtype:
        return NotImplemented
    return _product(node, dense(gy).T, dense(x))
