"""Operations on the channels of NHWC arrays: sums, scalings and concatenation."""

from collections.abc import Sequence

import numpy as np

from chainer_det.kernels.cpu.arrays import empty, min_rows
from chainer_det.kernels.cpu.jit import pointer
from chainer_det.kernels.cpu.pool import Parallel
from chainer_det.structures.boxes import Array

_MAX_BANDS = 64


def sums(a: Array) -> Array:
    """The sum of `a` for each channel, in float64."""
    return _reduce(a, a, 1)[0]


def sums_and_products(a: Array, b: Array) -> Array:
    """The sums of `a` and of `a * b` for each channel, in float64."""
    return _reduce(a, b, 2)


def rescale(x: Array, terms: Array) -> Array:
    """`(x - centre) * scale + shift`, where those three are the first rows of `terms`."""
    return _over_rows(_rescale, x, terms)


def scale(x: Array, factors: Array, gate: Array | None) -> Array:
    """`x * factors`, but 0 wherever `gate` is not positive."""
    return _over_rows(_scale, x, factors, x if gate is None else gate, gate is None)


def rescale_and_add(x: Array, other: Array, terms: Array) -> Array:
    """As `rescale`, plus `other` times the fourth row of `terms`."""
    return _over_rows(_rescale_and_add, x, other, terms)


def concatenate(maps: Sequence[Array]) -> Array:
    y, first = empty(*maps[0].shape[:-1], sum(x.shape[-1] for x in maps)), 0
    for x in maps:
        _copy_channels(x.size // x.shape[-1], min_rows(x.shape[-1]), x, first, y)
        first += x.shape[-1]
    return y


def _over_rows(function: Parallel, x: Array, *arguments: object) -> Array:
    y = empty(*x.shape)
    function(x.size // x.shape[-1], min_rows(x.shape[-1]), x, *arguments, y)
    return y


def _reduce(a: Array, b: Array, n_results: int) -> Array:
    """The bands of rows follow from the shape alone, so any number of threads gives one result."""
    depth = a.shape[-1]
    n_bands = min(-(-a.size // depth // max(min_rows(depth), 16)), _MAX_BANDS)
    parts = np.zeros((n_bands, n_results, depth))
    _sum_bands(n_bands, 1, a, b, parts)
    return parts.sum(axis=0)


@Parallel
def _sum_bands(start: int, stop: int, thread: int, a: Array, b: Array, parts: Array) -> None:
    (n_bands, n_results, depth), left, right = parts.shape, pointer(a), pointer(b)
    n_rows = a.size // depth
    for band in range(start, stop):
        totals = pointer(parts[band])
        for row in range(n_rows * band // n_bands, n_rows * (band + 1) // n_bands):
            if n_results == 1:
                for c in range(depth):
                    totals[c] += left[row * depth + c]
                continue
            for c in range(depth):
                value = np.float64(left[row * depth + c])
                totals[c] += value
                totals[depth + c] += value * right[row * depth + c]


@Parallel
def _rescale(start: int, stop: int, thread: int, inputs: Array, terms: Array, out: Array) -> None:
    depth, x, term, y = inputs.shape[-1], pointer(inputs), pointer(terms), pointer(out)
    for at in range(start * depth, stop * depth, depth):
        for c in range(depth):
            y[at + c] = (x[at + c] - term[c]) * term[depth + c] + term[2 * depth + c]


@Parallel
def _scale(
    start: int,
    stop: int,
    thread: int,
    inputs: Array,
    factors: Array,
    gates: Array,
    is_open: bool,
    out: Array,
) -> None:
    depth, x, y = inputs.shape[-1], pointer(inputs), pointer(out)
    factor, gate = pointer(factors), pointer(gates)
    for at in range(start * depth, stop * depth, depth):
        for c in range(depth):
            y[at + c] = x[at + c] * np.float32(is_open | (gate[at + c] > 0)) * factor[c]


@Parallel
def _rescale_and_add(
    start: int, stop: int, thread: int, inputs: Array, others: Array, terms: Array, out: Array
) -> None:
    depth, x, other = inputs.shape[-1], pointer(inputs), pointer(others)
    term, y = pointer(terms), pointer(out)
    for at in range(start * depth, stop * depth, depth):
        for c in range(depth):
            rescaled = (x[at + c] - term[c]) * term[depth + c] + term[2 * depth + c]
            y[at + c] = rescaled + other[at + c] * term[3 * depth + c]


@Parallel
def _copy_channels(start: int, stop: int, thread: int, x: Array, first: int, y: Array) -> None:
    depth, source, target = x.shape[-1], pointer(x), pointer(y)
    for row in range(start, stop):
        for c in range(depth):
            target[row * y.shape[-1] + first + c] = source[row * depth + c]
