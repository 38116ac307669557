"""Operations on the channels of NHWC arrays: sums, scalings and concatenation."""

from collections.abc import Callable, Sequence

import numpy as np

from chainer_det.kernels.cpu.arrays import empty, min_rows
from chainer_det.kernels.cpu.jit import kernel, pointer
from chainer_det.runtime.threads import parallel_for
from chainer_det.structures.boxes import Array


def sums(a: Array) -> Array:
    """The sum of `a` for each channel, in float64."""
    return _reduce(a, 1, lambda rows, out: _sums(_rows(a)[rows], out[0]))[0]


def sums_and_products(a: Array, b: Array) -> Array:
    """The sums of `a` and of `a * b` for each channel, in float64."""
    return _reduce(a, 2, lambda rows, out: _sums_and_products(_rows(a)[rows], _rows(b)[rows], *out))


def rescale(x: Array, centre: Array, scale: Array, shift: Array) -> Array:
    """`(x - centre) * scale + shift`."""
    y, terms = empty(*x.shape), np.array([centre, scale, shift], np.float32)
    _over_rows(x, lambda i, j: _rescale(_rows(x)[i:j], terms, _rows(y)[i:j]))
    return y


def scale(x: Array, factors: Array, gate: Array | None) -> Array:
    """`x * factors`, but 0 wherever `gate` is not positive."""
    y = empty(*x.shape)
    gates = _rows(x if gate is None else gate)
    _over_rows(
        x, lambda i, j: _scale(_rows(x)[i:j], factors, gates[i:j], gate is None, _rows(y)[i:j])
    )
    return y


def rescale_and_add(
    x: Array, centre: Array, scale: Array, shift: Array, other: Array, weight: Array
) -> Array:
    """`(x - centre) * scale + shift + other * weight`."""
    y, terms = empty(*x.shape), np.array([centre, scale, shift, weight], np.float32)
    _over_rows(
        x, lambda i, j: _rescale_and_add(_rows(x)[i:j], _rows(other)[i:j], terms, _rows(y)[i:j])
    )
    return y


def concatenate(maps: Sequence[Array]) -> Array:
    y = empty(*maps[0].shape[:-1], sum(x.shape[-1] for x in maps))
    _over_rows(y, lambda i, j: np.concatenate([_rows(x)[i:j] for x in maps], 1, _rows(y)[i:j]))
    return y


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _over_rows(x: Array, work: Callable[[int, int], object]) -> None:
    parallel_for(x.size // x.shape[-1], work, min_rows(x.shape[-1]))


def _reduce(x: Array, n_results: int, work: Callable[[slice, Array], None]) -> Array:
    """Each thread sums its rows. The parts are added in a fixed order, so results repeat."""
    parts: dict[int, Array] = {}

    def run(start: int, stop: int) -> None:
        parts[start] = np.zeros((n_results, x.shape[-1]))
        work(slice(start, stop), parts[start])

    _over_rows(x, run)
    return np.sum([parts[start] for start in sorted(parts)], axis=0)


@kernel
def _sums(a: Array, totals: Array) -> None:
    for row in range(len(a)):
        for c in range(a.shape[1]):
            totals[c] += a[row, c]


@kernel
def _sums_and_products(a: Array, b: Array, totals: Array, products: Array) -> None:
    for row in range(len(a)):
        for c in range(a.shape[1]):
            value = np.float64(a[row, c])
            totals[c] += value
            products[c] += value * b[row, c]


@kernel
def _rescale(x: Array, terms: Array, y: Array) -> None:
    depth, term = x.shape[1], pointer(terms)
    for row in range(len(x)):
        for c in range(depth):
            y[row, c] = (x[row, c] - term[c]) * term[depth + c] + term[2 * depth + c]


@kernel
def _scale(x: Array, factors: Array, gate: Array, is_open: bool, y: Array) -> None:
    for row in range(len(x)):
        for c in range(x.shape[1]):
            y[row, c] = x[row, c] * np.float32(is_open | (gate[row, c] > 0)) * factors[c]


@kernel
def _rescale_and_add(x: Array, other: Array, terms: Array, y: Array) -> None:
    depth, term = x.shape[1], pointer(terms)
    for row in range(len(x)):
        for c in range(depth):
            rescaled = (x[row, c] - term[c]) * term[depth + c] + term[2 * depth + c]
            y[row, c] = rescaled + other[row, c] * term[3 * depth + c]
