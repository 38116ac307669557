"""Batch normalisation of feature maps, with fixed statistics or those of the batch."""

import functools
from types import ModuleType, NotImplementedType

import chainer
import numpy as np
from chainer.functions.normalization.batch_normalization import (
    FixedBatchNormalization,
    GeneralBatchNormalizationImpl,
)

from chainer_det.kernels.cpu import channels, norm_terms
from chainer_det.kernels.cpu.arrays import dense, to_nchw, to_nhwc
from chainer_det.kernels.cpu.replacements.supported import (
    ALL_BUT_CHANNELS,
    Inputs,
    Outputs,
    supported,
)
from chainer_det.kernels.recording import computed
from chainer_det.structures.boxes import Array


def fixed_batch_norm(node: FixedBatchNormalization, inputs: Inputs) -> Outputs:
    x, gamma, beta, mean, var = inputs
    per_channel = x.ndim == 4 and gamma.ndim == 1 and node.axis in (None, ALL_BUT_CHANNELS)
    if not per_channel or not supported(*inputs):
        return NotImplemented
    node.retain_inputs((0, 1, 3, 4))
    node.axis, node.key_axis = ALL_BUT_CHANNELS, (1,)
    node.expander = (None, slice(None), None, None)
    scale = gamma / np.sqrt(var + node.eps)
    return (to_nchw(channels.rescale(to_nhwc(x), np.array([mean, scale, beta], np.float32))),)


def fixed_batch_norm_backward(
    node: FixedBatchNormalization,
    indexes: tuple[int, ...],
    grad_outputs: tuple[chainer.Variable, ...],
) -> tuple[chainer.Variable, ...] | NotImplementedType:
    x, gamma, mean, var = (variable.array for variable in node.get_retained_inputs())
    per_channel = x.ndim == 4 and node.axis == ALL_BUT_CHANNELS
    # Double backpropagation and gradients of the statistics are left to Chainer.
    if chainer.config.enable_backprop or max(indexes) > 2 or not per_channel:
        return NotImplemented
    if not supported(x, gamma, mean, var, grad_outputs[0].array):
        return NotImplemented
    gy, inv_std = to_nhwc(grad_outputs[0].array), 1 / np.sqrt(var + node.eps)
    grads = {}
    if 0 in indexes:
        grads[0] = to_nchw(channels.scale(gy, (gamma * inv_std).astype(np.float32), None))
    if max(indexes) > 0:
        total, product = channels.sums_and_products(gy, to_nhwc(x))
        grads[1], grads[2] = (product - total * mean) * inv_std, total
    return tuple(chainer.Variable(grads[i].astype(np.float32, copy=False)) for i in indexes)


def _mean_over_ranks(implementation: GeneralBatchNormalizationImpl, sums: Array) -> Array:
    """Average `sums` over ranks, if this is ChainerMN's subclass, which has a communicator."""
    if hasattr(implementation, "comm"):
        implementation.comm._multi_node_mean(None, sums)
    return sums


def batch_norm(
    implementation: GeneralBatchNormalizationImpl,
    *,
    axis: tuple[int, ...],
    gamma: Array,
    x: Array,
    beta: Array,
    eps: float,
    decay: float,
    running_mean: Array | None,
    running_var: Array | None,
    **_: object,
) -> tuple[Array | None, ...] | NotImplementedType:
    if x.ndim != 4 or axis != ALL_BUT_CHANNELS or not supported(x, gamma, beta, running_mean):
        return NotImplemented
    run = functools.partial(_normalise, implementation, eps, decay)
    y, mean, var, inv_std = computed(run, x, gamma, beta, running_mean, running_var)
    return y, None, running_mean, running_var, mean, var, inv_std, None


def _normalise(
    implementation: GeneralBatchNormalizationImpl,
    eps: float,
    decay: float,
    x: Array,
    gamma: Array,
    beta: Array,
    running_mean: Array | None,
    running_var: Array | None,
) -> tuple[Array, ...]:
    x, count, terms = to_nhwc(x), x.size // gamma.size, np.empty((5, len(gamma)), np.float32)
    sums = _mean_over_ranks(implementation, channels.sums_and_products(x, x))
    norm_terms.of_batch(sums, count, dense(gamma), dense(beta), float(eps), terms)
    mean, var, inv_std = terms[0], terms[3], terms[4]
    if running_mean is not None and running_var is not None:
        norm_terms.follow(running_mean, mean, float(decay), 1.0)
        norm_terms.follow(running_var, var, float(decay), count / max(count - 1, 1))
    return to_nchw(channels.rescale(x, terms)), mean, var, inv_std


def batch_norm_backward(
    implementation: GeneralBatchNormalizationImpl,
    axis: tuple[int, ...],
    gamma: Array,
    gy: Array,
    x: Array,
    x_layout: object,
    xp: ModuleType,
    expander: object,
    mean: Array,
    inv_std: Array,
    *_: object,
    **__: object,
) -> tuple[Array | None, ...] | NotImplementedType:
    if x.ndim != 4 or axis != ALL_BUT_CHANNELS or not supported(x, gamma, gy):
        return NotImplemented
    run = functools.partial(_gradients, implementation)
    gx, ggamma, gbeta = computed(run, x, gy, gamma, mean, inv_std)
    return gx, None, ggamma, gbeta


def _gradients(
    implementation: GeneralBatchNormalizationImpl,
    x: Array,
    gy: Array,
    gamma: Array,
    mean: Array,
    inv_std: Array,
) -> tuple[Array, ...]:
    x, gy, count = to_nhwc(x), to_nhwc(gy), x.size // gamma.size
    sums = _mean_over_ranks(implementation, channels.sums_and_products(gy, x))
    terms = np.empty((6, len(gamma)), np.float32)
    norm_terms.of_gradient(sums, count, dense(gamma), dense(mean), dense(inv_std), terms)
    return to_nchw(channels.rescale_and_add(x, gy, terms)), terms[4], terms[5]
