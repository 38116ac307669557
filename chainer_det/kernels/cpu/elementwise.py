"""Operations that touch each value once: activations and sums."""

import numpy as np

from chainer_det.kernels.cpu.arrays import dense, empty, min_rows, to_nchw, to_nhwc
from chainer_det.kernels.cpu.jit import pointer
from chainer_det.kernels.cpu.pool import Parallel, parallel_for
from chainer_det.structures.boxes import Array


def relu(x: Array) -> Array:
    return _map(_relu, x)


def relu_gradient(y: Array, gy: Array) -> Array:
    return _map(_relu_gradient, y, gy)


def scale_where_not_positive(values: Array, signs: Array, slope: float) -> Array:
    """Leaky ReLU of `values`, or with the layer's output as `signs`, its gradient."""
    return _map(_scale_where_not_positive, values, signs, scalars=(np.float32(slope),))


def sigmoid(x: Array) -> Array:
    """Chainer's formula. It is not compiled, because only NumPy's tanh is vectorised."""
    (source,), flat, y = _flattened((x,))

    def compute(start: int, stop: int) -> None:
        part = flat[start:stop]
        np.tanh(np.multiply(source[start:stop], 0.5, out=part), out=part)
        part *= 0.5
        part += 0.5

    parallel_for(len(flat), compute, 8 * min_rows(1))
    return y


def sigmoid_gradient(y: Array, gy: Array) -> Array:
    return _map(_sigmoid_gradient, y, gy)


def add(a: Array, b: Array) -> Array:
    return _map(_add, a, b)


def _map(function: Parallel, *inputs: Array, scalars: tuple[np.float32, ...] = ()) -> Array:
    sources, flat, result = _flattened(inputs)
    function(len(flat), min_rows(1), *sources, flat, *scalars)
    return result


def _flattened(inputs: tuple[Array, ...]) -> tuple[list[Array], Array, Array]:
    """Returns the inputs and an empty result, all flat in one order, and that result in shape.

    Feature maps come out channels-last, unless every input is channels-first.
    """
    channels_last = inputs[0].ndim == 4 and not all(x.flags.c_contiguous for x in inputs)
    arrays = list(map(to_nhwc if channels_last else dense, inputs))
    out = empty(*arrays[0].shape)
    return [x.ravel() for x in arrays], out.ravel(), to_nchw(out) if channels_last else out


@Parallel
def _relu(start: int, stop: int, thread: int, inputs: Array, out: Array) -> None:
    x, y = pointer(inputs), pointer(out)
    for i in range(start, stop):
        y[i] = np.float32(0) if x[i] < 0 else x[i]  # NaN passes, as in Chainer.


@Parallel
def _relu_gradient(start: int, stop: int, thread: int, a: Array, b: Array, out: Array) -> None:
    y, gy, gx = pointer(a), pointer(b), pointer(out)
    for i in range(start, stop):
        gx[i] = gy[i] * np.float32(y[i] > 0)


@Parallel
def _scale_where_not_positive(
    start: int, stop: int, thread: int, a: Array, b: Array, out: Array, slope: np.float32
) -> None:
    values, signs, result = pointer(a), pointer(b), pointer(out)
    for i in range(start, stop):
        result[i] = values[i] * (slope if signs[i] <= 0 else np.float32(1))


@Parallel
def _sigmoid_gradient(start: int, stop: int, thread: int, a: Array, b: Array, out: Array) -> None:
    y, gy, gx = pointer(a), pointer(b), pointer(out)
    for i in range(start, stop):
        gx[i] = gy[i] * y[i] * (np.float32(1) - y[i])


@Parallel
def _add(start: int, stop: int, thread: int, a: Array, b: Array, out: Array) -> None:
    left, right, result = pointer(a), pointer(b), pointer(out)
    for i in range(start, stop):
        result[i] = left[i] + right[i]
