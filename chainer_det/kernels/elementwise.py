"""Operations that touch each value once: activations, sums and optimizer steps."""

from collections.abc import Callable
from typing import Any

import numpy as np

from chainer_det.kernels.arrays import (
    MIN_ELEMENTS_PER_THREAD,
    dense,
    empty,
    is_cpu_float32,
    to_nchw,
    to_nhwc,
)
from chainer_det.kernels.jit import kernel
from chainer_det.runtime.threads import parallel_for

Array = np.ndarray


def relu(x: Array) -> Array:
    return _map(_relu, x)


def relu_gradient(y: Array, gy: Array) -> Array:
    return _map(_relu_gradient, y, gy)


def add(a: Array, b: Array) -> Array:
    return _map(_add, a, b)


def decay_weights(weights: Array, grad: Array, rate: float) -> None:
    _in_place(_decay, (weights, grad), rate)


def approach(average: Any, target: Any, rate: float) -> None:
    """Move `average` by this share of the way to `target`, on any device."""
    if is_cpu_float32(average, target) and average.flags.carray and target.flags.carray:
        _in_place(_approach, (average, target), rate)
    else:
        average += rate * (target - average)


def momentum_step(weights: Array, grad: Array, velocity: Array, lr: float, momentum: float) -> None:
    _in_place(_momentum_step, (weights, grad, velocity), lr, momentum)


def adam_step(
    arrays: tuple[Array, Array, Array, Array],
    step_size: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
) -> None:
    """`arrays` are the weights, their gradient and its two moments."""
    _in_place(_adam_step, arrays, step_size, 1 - betas[0], 1 - betas[1], eps, 1 - decay)


def _map(function: Callable[..., None], *inputs: Array) -> Array:
    """Feature maps come out channels-last, unless every input is channels-first."""
    channels_last = inputs[0].ndim == 4 and not all(x.flags.c_contiguous for x in inputs)
    arrays = [to_nhwc(x) if channels_last else dense(x) for x in inputs]
    out = empty(*arrays[0].shape)
    _in_place(function, (*arrays, out))
    return to_nchw(out) if channels_last else out


def _in_place(function: Callable[..., None], arrays: tuple[Array, ...], *numbers: float) -> None:
    flat = [array.reshape(-1) for array in arrays]
    scalars = [np.float32(number) for number in numbers]
    parallel_for(
        flat[0].size,
        lambda i, j: function(*(array[i:j] for array in flat), *scalars),
        MIN_ELEMENTS_PER_THREAD,
    )


@kernel
def _relu(x: Array, y: Array) -> None:
    for i in range(len(x)):
        y[i] = np.float32(0) if x[i] < 0 else x[i]  # NaN passes, as in Chainer.


@kernel
def _relu_gradient(y: Array, gy: Array, gx: Array) -> None:
    for i in range(len(y)):
        gx[i] = gy[i] * np.float32(y[i] > 0)


@kernel
def _add(a: Array, b: Array, out: Array) -> None:
    for i in range(len(a)):
        out[i] = a[i] + b[i]


@kernel
def _decay(weights: Array, grad: Array, rate: Any) -> None:
    for i in range(len(weights)):
        grad[i] += rate * weights[i]


@kernel
def _approach(average: Array, target: Array, rate: Any) -> None:
    for i in range(len(average)):
        average[i] += rate * (target[i] - average[i])


@kernel
def _momentum_step(weights: Array, grad: Array, velocity: Array, lr: Any, momentum: Any) -> None:
    for i in range(len(weights)):
        step = momentum * velocity[i] - lr * grad[i]
        velocity[i] = step
        weights[i] += step


@kernel
def _adam_step(
    weights: Array,
    grad: Array,
    mean: Array,
    square: Array,
    step_size: Any,
    mean_rate: Any,
    square_rate: Any,
    eps: Any,
    kept: Any,
) -> None:
    for i in range(len(weights)):
        g = grad[i]
        m, v = mean[i] + mean_rate * (g - mean[i]), square[i] + square_rate * (g * g - square[i])
        mean[i], square[i] = m, v
        weights[i] = kept * weights[i] - step_size / (np.sqrt(v) + eps) * m
