"""Stand-ins for Chainer's CPU methods. Each returns NotImplemented for a case it does not cover.

They replace computation only. The graph keeps Chainer's own function nodes, so function hooks
and double backpropagation work as before.
"""

import functools
from collections.abc import Callable
from typing import Any

import chainer
import numpy as np
from chainer.utils import get_conv_outsize

from chainer_det.kernels import boxes, channels, convolution, elementwise, pooling
from chainer_det.kernels.arrays import dense, is_cpu_float32, matmul, to_nchw, to_nhwc
from chainer_det.kernels.convolution import Window, window_of
from chainer_det.kernels.roi_functions import RoIAlign, RoIMaxPool
from chainer_det.runtime.threads import serial_blas

Array = np.ndarray
Arrays = tuple[Any, ...]
Node = Any

_ALL_BUT_CHANNELS = (0, 2, 3)


def _covered(*arrays: Any) -> bool:
    return is_cpu_float32(*arrays) and all(a is None or (a.ndim and a.size) for a in arrays)


def _on_host(*arrays: Any) -> bool:
    return all(type(a) is Array for a in arrays)


def _widened(method: Callable[..., Any]) -> Callable[..., Any]:
    """Sum float16 products in float32, as a GPU does. NumPy's own are a hundred times slower."""

    @functools.wraps(method)
    def run(node: Node, *arrays: Array | None) -> Any:
        if not all(a is None or (type(a) is Array and a.dtype == np.float16) for a in arrays):
            return method(node, *arrays)
        result = method(node, *(a if a is None else a.astype(np.float32) for a in arrays))
        return result if result is NotImplemented else (result[0].astype(np.float16),)

    return run


@_widened
def convolution_2d(node: Node, x: Array, W: Array, b: Array | None) -> Any:
    if not _covered(x, W, b):
        return NotImplemented
    out_size = node._get_out_size(x.shape, W.shape)
    return (
        to_nchw(convolution.convolve(to_nhwc(x), W, b, window_of(node, W.shape[2:]), out_size)),
    )


@_widened
def deconvolution_2d(node: Node, x: Array, W: Array, b: Array | None) -> Any:
    if not _covered(x, W, b):
        return NotImplemented
    size = (node.outh, node.outw)
    y = convolution.input_gradient(to_nhwc(x), W, window_of(node, W.shape[2:]), size)
    return (to_nchw(y if b is None else y + b),)


@_widened
def convolution_2d_weight_gradient(node: Node, x: Array, gy: Array) -> Any:
    if not _covered(x, gy):
        return NotImplemented
    gW = convolution.weight_gradient(to_nhwc(x), to_nhwc(gy), window_of(node, node.W_shape[2:]))
    return (gW.astype(node.W_dtype, copy=False),)


@_widened
def _product(node: Node, a: Array, b: Array) -> Any:
    if not _covered(a, b):
        return NotImplemented
    node.retain_inputs((0, 1))
    node._config_use_ideep = chainer.config.use_ideep
    with serial_blas():
        return (matmul(a, b),)


def linear(node: Node, inputs: Arrays) -> Any:
    x, W, *bias = inputs
    if not _on_host(x, W) or chainer.config.schedule_func is not None:
        return NotImplemented
    result = _product(node, dense(x), dense(W).T)
    if bias and result is not NotImplemented:
        np.add(result[0], bias[0], out=result[0])
    return result


def linear_input_gradient(node: Node, inputs: Arrays) -> Any:
    W, gy = inputs
    return _product(node, dense(gy), dense(W)) if _on_host(W, gy) else NotImplemented


def linear_weight_gradient(node: Node, inputs: Arrays) -> Any:
    x, gy = inputs
    if not _on_host(x, gy) or node._w_dtype != x.dtype:
        return NotImplemented
    return _product(node, dense(gy).T, dense(x))


def relu(node: Node, inputs: Arrays) -> Any:
    if not _covered(*inputs):
        return NotImplemented
    node.retain_outputs((0,))
    return (elementwise.relu(*inputs),)


def relu_gradient(node: Node, inputs: Arrays) -> Any:
    if not _covered(node.b, *inputs):
        return NotImplemented
    return (elementwise.relu_gradient(node.b, *inputs),)


def add(node: Node, inputs: Arrays) -> Any:
    if len(inputs) != 2 or not _covered(*inputs) or inputs[0].shape != inputs[1].shape:
        return NotImplemented
    return (elementwise.add(*inputs),)


def channel_sum(node: Node, inputs: Arrays) -> Any:
    (x,) = inputs
    if node.axis != _ALL_BUT_CHANNELS or node.keepdims or x.ndim != 4 or not _covered(x):
        return NotImplemented
    return (channels.sums(to_nhwc(x)).astype(np.float32),)


def max_pooling(node: Node, inputs: Arrays) -> Any:
    (x,) = inputs
    if node.ndim != 2 or node.return_indices or not _covered(x):
        return NotImplemented
    height, width = (
        get_conv_outsize(*axis, cover_all=node.cover_all)
        for axis in zip(x.shape[2:], node.ksize, node.stride, node.pad)
    )
    if min(height, width) < 1 or node.ksize[0] * node.ksize[1] > pooling.MAX_WINDOW:
        return NotImplemented
    y, winners = pooling.max_pool(
        to_nhwc(x), Window(node.ksize, node.stride, node.pad), (height, width)
    )
    node._in_shape, node._in_dtype, node.indexes = x.shape, x.dtype, to_nchw(winners)
    return (to_nchw(y),)


def max_pooling_gradient(node: Node, inputs: Arrays) -> Any:
    pool = node.func
    if pool.indexes.dtype != np.uint8 or not _covered(*inputs):
        return NotImplemented
    window = Window(pool.ksize, pool.stride, pool.pad)
    gx = pooling.max_pool_gradient(
        to_nhwc(inputs[0]), to_nhwc(pool.indexes), window, pool._in_shape[2:]
    )
    return (to_nchw(gx),)


def upsample(node: Node, x: Array) -> Any:
    if node.ph or node.pw or not _covered(x):
        return NotImplemented
    return (to_nchw(to_nhwc(x).repeat(node.kw, axis=2).repeat(node.kh, axis=1)),)


def upsample_gradient(node: Node, gy: Array) -> Any:
    if node.ph or node.pw or not _covered(gy):
        return NotImplemented
    n, depth, height, width = gy.shape
    cells = to_nhwc(gy).reshape(n, height // node.kh, node.kh, width // node.kw, node.kw, depth)
    return (to_nchw(cells.sum(axis=2).sum(axis=3)),)


def fixed_batch_norm(node: Node, inputs: Arrays) -> Any:
    x, gamma, beta, mean, var = inputs
    per_channel = x.ndim == 4 and gamma.ndim == 1 and node.axis in (None, _ALL_BUT_CHANNELS)
    if not per_channel or not _covered(*inputs):
        return NotImplemented
    node.retain_inputs((0, 1, 3, 4))
    node.axis, node.key_axis = _ALL_BUT_CHANNELS, (1,)
    node.expander = (None, slice(None), None, None)
    scale = gamma / np.sqrt(var + node.eps)
    return (to_nchw(channels.rescale(to_nhwc(x), mean, scale, beta)),)


def fixed_batch_norm_backward(node: Node, indexes: tuple[int, ...], grad_outputs: Arrays) -> Any:
    x, gamma, mean, var = (variable.array for variable in node.get_retained_inputs())
    per_channel = x.ndim == 4 and node.axis == _ALL_BUT_CHANNELS
    # Double backpropagation and gradients of the statistics are left to Chainer.
    if chainer.config.enable_backprop or max(indexes) > 2 or not per_channel:
        return NotImplemented
    if not _covered(x, gamma, mean, var, grad_outputs[0].array):
        return NotImplemented
    gy, inv_std = to_nhwc(grad_outputs[0].array), 1 / np.sqrt(var + node.eps)
    grads = {}
    if 0 in indexes:
        grads[0] = to_nchw(channels.rescale(gy, 0 * mean, gamma * inv_std, 0 * mean))
    if max(indexes) > 0:
        total, product = channels.sums_and_products(gy, to_nhwc(x))
        grads[1], grads[2] = (product - total * mean) * inv_std, total
    return tuple(chainer.Variable(grads[i].astype(np.float32, copy=False)) for i in indexes)


def _over_ranks(implementation: Any, sums: Array) -> Array:
    """ChainerMN's subclass of the implementation carries a communicator."""
    if hasattr(implementation, "comm"):
        implementation.comm._multi_node_mean(None, sums)
    return sums


def batch_norm(
    implementation: Any,
    *,
    axis: tuple[int, ...],
    gamma: Array,
    x: Array,
    beta: Array,
    eps: float,
    decay: float,
    running_mean: Array | None,
    running_var: Array | None,
    **_: Any,
) -> Any:
    if x.ndim != 4 or axis != _ALL_BUT_CHANNELS or not _covered(x, gamma, beta, running_mean):
        return NotImplemented
    x, count = to_nhwc(x), x.size // gamma.size
    mean, square = _over_ranks(implementation, channels.sums_and_products(x, x)) / count
    mean, var = mean.astype(np.float32), np.maximum(square - mean**2, 0).astype(np.float32)
    inv_std = 1 / np.sqrt(var + eps)
    if running_mean is not None and running_var is not None:
        running_mean[:] = decay * running_mean + (1 - decay) * mean
        running_var[:] = decay * running_var + (1 - decay) * count / max(count - 1, 1) * var
    y = to_nchw(channels.rescale(x, mean, gamma * inv_std, beta))
    return y, None, running_mean, running_var, mean, var, inv_std, None


def batch_norm_backward(
    implementation: Any,
    axis: tuple[int, ...],
    gamma: Array,
    gy: Array,
    x: Array,
    x_layout: Any,
    xp: Any,
    expander: Any,
    mean: Array,
    inv_std: Array,
    *_: Any,
    **__: Any,
) -> Any:
    if x.ndim != 4 or axis != _ALL_BUT_CHANNELS or not _covered(x, gamma, gy):
        return NotImplemented
    x, gy, count = to_nhwc(x), to_nhwc(gy), x.size // gamma.size
    gbeta, product = _over_ranks(implementation, channels.sums_and_products(gy, x))
    ggamma, scale = (product - gbeta * mean) * inv_std, gamma * inv_std
    gx = channels.rescale_and_add(
        x, mean, -scale * inv_std * ggamma / count, -scale * gbeta / count, gy, scale
    )
    return to_nchw(gx), None, ggamma.astype(np.float32), gbeta.astype(np.float32)


def roi_max_pool(node: Node, inputs: Arrays) -> Any:
    return RoIMaxPool.forward_cpu(node, inputs) if is_cpu_float32(*inputs) else NotImplemented


def roi_max_pool_backward(node: Node, indexes: tuple[int, ...], grad_outputs: Arrays) -> Any:
    if not is_cpu_float32(grad_outputs[0].array):
        return NotImplemented
    return RoIMaxPool.backward(node, indexes, grad_outputs)


roi_align, roi_align_backward = RoIAlign.forward_cpu, RoIAlign.backward_cpu


def non_maximum_suppression(
    bbox: Array, thresh: float, score: Array | None = None, limit: int | None = None
) -> Any:
    if bbox.dtype not in (np.float32, np.float64) or not len(bbox):
        return NotImplemented
    if score is None:
        return boxes.suppress(bbox, thresh, limit)
    order = score.argsort()[::-1]
    return order[boxes.suppress(bbox[order], thresh, limit)].astype(np.int32)


def _updatable(*arrays: Any) -> bool:
    return all(a is not None and _covered(a) and a.flags.carray for a in arrays)


def weight_decay(hook: Any, rule: Any, param: chainer.Parameter) -> Any:
    if param._loss_scale is not None or not _updatable(param.array, param.grad):
        return NotImplemented
    return elementwise.decay_weights(param.array, param.grad, hook.rate)


def momentum_sgd(rule: Any, param: chainer.Parameter) -> Any:
    if param.grad is None or not _updatable(param.array, param.grad, rule.state["v"]):
        return NotImplemented
    settings = rule.hyperparam
    return elementwise.momentum_step(
        param.array, param.grad, rule.state["v"], settings.lr, settings.momentum
    )


def adam(rule: Any, param: chainer.Parameter) -> Any:
    settings = rule.hyperparam
    if param.grad is None or settings.amsgrad or settings.adabound:
        return NotImplemented
    arrays = (param.array, param.grad, rule.state["m"], rule.state["v"])
    if not _updatable(*arrays):
        return NotImplemented
    rule._check_eps(np.float32)
    betas, decay = (settings.beta1, settings.beta2), settings.eta * settings.weight_decay_rate
    return elementwise.adam_step(arrays, settings.eta * rule.alpha_t, betas, settings.eps, decay)
