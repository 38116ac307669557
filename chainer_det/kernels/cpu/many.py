"""One call for an operation on hundreds of arrays, as `gpu/many.py` has them for a GPU.

The kernel gets a table of the arrays' addresses, and takes them in pieces that fit the cache.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from chainer_det.kernels.cpu.arrays import address_of
from chainer_det.kernels.cpu.jit import Intrinsic, Pointer, inline
from chainer_det.kernels.cpu.pool import Parallel
from chainer_det.kernels.cpu.simd import LANES, lane_sum, load, zero
from chainer_det.structures.boxes import Array

_PIECE = 1 << 13
_SIZE, _END = 0, -1  # A row of the table has the size, the addresses, and where its pieces end.


def can_take(arrays: Iterable[object]) -> bool:
    """Whether there is an array, and all are dense float32 ones of NumPy with a value."""
    single = np.dtype(np.float32)
    fits = [
        type(a) is np.ndarray and a.dtype == single and a.flags.carray and a.size for a in arrays
    ]
    return all(fits) and bool(fits)


class Operation:
    def __init__(self, kernel: Parallel) -> None:
        self._kernel = kernel

    def __call__(
        self,
        rows: Sequence[Sequence[Array]],
        numbers: Sequence[Sequence[float]] = (),
        shared: float = 0,
    ) -> Array:
        """A row has arrays of one size, and its own numbers. Returns each piece's total."""
        table = np.array([[row[0].size, *map(address_of, row), 0] for row in rows], np.int64)
        table[:, _END] = np.cumsum(-(-table[:, _SIZE] // _PIECE))
        totals, floats = np.zeros(table[-1, _END]), np.array(numbers, np.float32, ndmin=2)
        self._kernel(len(totals), 4, table, floats, np.float32(shared), totals)
        return totals


@intrinsic
def _floats_at(typing_context: Context, address: types.Type) -> Intrinsic:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        return builder.inttoptr(values[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.int64), generate


@inline
def _find(table: Array, piece: int) -> tuple[int, int, Pointer, Pointer, Pointer, Pointer]:
    """Returns a piece's row, its size and its values in the row's arrays, however many exist."""
    row = 0
    while table[row, _END] <= piece:
        row += 1
    first, last = (piece - (table[row - 1, _END] if row else 0)) * _PIECE, table.shape[1] - 2
    return (
        row,
        min(table[row, _SIZE] - first, _PIECE),
        _floats_at(table[row, 1] + 4 * first),
        _floats_at(table[row, min(2, last)] + 4 * first),
        _floats_at(table[row, min(3, last)] + 4 * first),
        _floats_at(table[row, min(4, last)] + 4 * first),
    )


@inline
def _scale_and_decay(size: int, x: Pointer, grad: Pointer, factor: float, rate: float) -> None:
    if factor != 1:
        for i in range(size):
            grad[i] *= factor
    if rate:
        for i in range(size):
            grad[i] += rate * x[i]


@Operation
@Parallel
def approach(
    start: int, stop: int, thread: int, table: Array, numbers: Array, rate: float, totals: Array
) -> None:
    for piece in range(start, stop):
        _, size, mean, x, _, _ = _find(table, piece)
        for i in range(size):
            mean[i] += rate * (x[i] - mean[i])


@Operation
@Parallel
def square(
    start: int, stop: int, thread: int, table: Array, numbers: Array, factor: float, totals: Array
) -> None:
    """Sums the squares of `x * factor`."""
    for piece in range(start, stop):
        _, size, x, _, _, _ = _find(table, piece)
        total = zero()
        for i in range(0, size - LANES + 1, LANES):
            values = factor * load(x, i)
            total = total + values * values
        totals[piece] = lane_sum(total)
        for i in range(size - size % LANES, size):
            totals[piece] += (factor * x[i]) ** 2


@Operation
@Parallel
def scale(
    start: int, stop: int, thread: int, table: Array, numbers: Array, factor: float, totals: Array
) -> None:
    for piece in range(start, stop):
        _, size, x, _, _, _ = _find(table, piece)
        for i in range(size):
            x[i] *= factor


@Operation
@Parallel
def decay(
    start: int, stop: int, thread: int, table: Array, numbers: Array, rate: float, totals: Array
) -> None:
    for piece in range(start, stop):
        _, size, x, grad, _, _ = _find(table, piece)
        for i in range(size):
            grad[i] += rate * x[i]


@Operation
@Parallel
def momentum_step(
    start: int, stop: int, thread: int, table: Array, numbers: Array, factor: float, totals: Array
) -> None:
    for piece in range(start, stop):
        row, size, x, grad, v, _ = _find(table, piece)
        rate, momentum, before, after = numbers[row]
        _scale_and_decay(size, x, grad, factor, rate)
        for i in range(size):
            step = momentum * v[i] - before * grad[i]
            v[i] = step
            x[i] += after * step


@Operation
@Parallel
def adam_step(
    start: int, stop: int, thread: int, table: Array, numbers: Array, factor: float, totals: Array
) -> None:
    for piece in range(start, stop):
        row, size, x, grad, means, squares = _find(table, piece)
        rate, step, m_rate, v_rate, eps, shrink = numbers[row]
        _scale_and_decay(size, x, grad, factor, rate)
        for i in range(size):
            g, m, v = grad[i], means[i], squares[i]
            m, v = m + m_rate * (g - m), v + v_rate * (g * g - v)
            means[i], squares[i] = m, v
            x[i] = (np.float32(1) - shrink) * x[i] - step / (np.sqrt(v) + eps) * m
