"""Operations that touch each value once: activations, sums and optimizer steps."""

from collections.abc import Callable

import numpy as np

from chainer_det.kernels.cpu.arrays import (
    MIN_ELEMENTS_PER_THREAD,
    dense,
    empty,
    is_cpu_float32,
    to_nchw,
    to_nhwc,
)
from chainer_det.kernels.cpu.jit import kernel
from chainer_det.runtime.threads import parallel_for
from chainer_det.structures.boxes import Array


def relu(x: Array) -> Array:
    return _map(_relu, x)


def relu_gradient(y: Array, gy: Array) -> Array:
    return _map(_relu_gradient, y, gy)


def scale_where_not_positive(values: Array, signs: Array, slope: float) -> Array:
    """Leaky ReLU of `values`, or with the layer's output as `signs`, its gradient."""
    return _map(_scale_where_not_positive, values, signs, scalars=(slope,))


def sigmoid(x: Array) -> Array:
    return _map(_sigmoid, x)


def sigmoid_gradient(y: Array, gy: Array) -> Array:
    return _map(_sigmoid_gradient, y, gy)


def add(a: Array, b: Array) -> Array:
    return _map(_add, a, b)


def decay_weights(weights: Array, grad: Array, rate: float) -> None:
    _in_place(_decay, (weights, grad), rate)


def approach(average: Array, target: Array, rate: float) -> None:
    """Move `average` by this share of the way to `target`, on any device."""
    if is_cpu_float32(average, target) and average.flags.carray and target.flags.carray:
        _in_place(_approach, (average, target), rate)
    else:
        average += rate * (target - average)


def momentum_step(weights: Array, grad: Array, velocity: Array, lr: float, momentum: float) -> None:
    _in_place(_momentum_step, (weights, grad, velocity), lr, momentum)


def corrected_momentum_step(
    weights: Array, grad: Array, velocity: Array, lr: float, momentum: float
) -> None:
    _in_place(_corrected_momentum_step, (weights, grad, velocity), lr, momentum)


def adam_step(
    arrays: tuple[Array, Array, Array, Array],
    step_size: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
) -> None:
    """`arrays` are the weights, their gradient and its two moments."""
    _in_place(_adam_step, arrays, step_size, 1 - betas[0], 1 - betas[1], eps, 1 - decay)


def _map(function: Callable[..., None], *inputs: Array, scalars: tuple[float, ...] = ()) -> Array:
    """Feature maps come out channels-last, unless every input is channels-first."""
    channels_last = inputs[0].ndim == 4 and not all(x.flags.c_contiguous for x in inputs)
    arrays = [to_nhwc(x) if channels_last else dense(x) for x in inputs]
    out = empty(*arrays[0].shape)
    _in_place(function, (*arrays, out), *scalars)
    return to_nchw(out) if channels_last else out


def _in_place(function: Callable[..., None], arrays: tuple[Array, ...], *numbers: float) -> None:
    """Call `function` on each thread's part of the flattened arrays, and the numbers."""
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
def _scale_where_not_positive(values: Array, signs: Array, out: Array, slope: np.float32) -> None:
    for i in range(len(values)):
        out[i] = values[i] * (slope if signs[i] <= 0 else np.float32(1))


def _sigmoid(x: Array, y: Array) -> None:
    """Chainer's formula, in place. Not compiled, because only NumPy's tanh is vectorised."""
    np.tanh(np.multiply(x, 0.5, out=y), out=y)
    y *= 0.5
    y += 0.5


@kernel
def _sigmoid_gradient(y: Array, gy: Array, gx: Array) -> None:
    for i in range(len(y)):
        gx[i] = gy[i] * y[i] * (np.float32(1) - y[i])


@kernel
def _add(a: Array, b: Array, out: Array) -> None:
    for i in range(len(a)):
        out[i] = a[i] + b[i]


@kernel
def _decay(weights: Array, grad: Array, rate: np.float32) -> None:
    for i in range(len(weights)):
        grad[i] += rate * weights[i]


@kernel
def _approach(average: Array, target: Array, rate: np.float32) -> None:
    for i in range(len(average)):
        average[i] += rate * (target[i] - average[i])


@kernel
def _momentum_step(
    weights: Array, grad: Array, velocity: Array, lr: np.float32, momentum: np.float32
) -> None:
    for i in range(len(weights)):
        step = momentum * velocity[i] - lr * grad[i]
        velocity[i] = step
        weights[i] += step


@kernel
def _corrected_momentum_step(
    weights: Array, grad: Array, velocity: Array, lr: np.float32, momentum: np.float32
) -> None:
    for i in range(len(weights)):
        step = momentum * velocity[i] - grad[i]
        velocity[i] = step
        weights[i] += lr * step


@kernel
def _adam_step(
    weights: Array,
    grad: Array,
    mean: Array,
    square: Array,
    step_size: np.float32,
    mean_rate: np.float32,
    square_rate: np.float32,
    eps: np.float32,
    weight_factor: np.float32,
) -> None:
    for i in range(len(weights)):
        g = grad[i]
        m, v = mean[i] + mean_rate * (g - mean[i]), square[i] + square_rate * (g * g - square[i])
        mean[i], square[i] = m, v
        weights[i] = weight_factor * weights[i] - step_size / (np.sqrt(v) + eps) * m
