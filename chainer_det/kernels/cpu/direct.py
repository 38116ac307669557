"""Convolution as a matrix product whose rows are read straight from the image."""

import functools

import numpy as np

from chainer_det.kernels.cpu.arrays import dense, empty, min_rows, round_up, scratch
from chainer_det.kernels.cpu.finishing import Finish, Terms, open_terms, store_finished
from chainer_det.kernels.cpu.jit import kernel, pointer
from chainer_det.kernels.cpu.simd import (
    LANES,
    PANEL,
    ROWS,
    gather,
    load,
    multiply,
    store,
    store_block,
    zero_block,
)
from chainer_det.kernels.window import Window
from chainer_det.runtime.threads import parallel_for, parallel_pieces
from chainer_det.structures.boxes import Array, Pair

_PIXELS = 48  # These meet all filters while they are in the cache. A multiple of ROWS.
_PIECE_WORK = 1 << 24  # Multiplications that are worth a call from Python.


def convolve(x: Array, W: Array, finish: Finish, window: Window, out_size: Pair) -> Array:
    x, W = _padded(x, window, out_size), dense(W)
    n_images, _, width, depth = x.shape
    filters = empty(-(-len(W) // PANEL), *window.size, depth, PANEL)
    parallel_for(len(filters), lambda i, j: _pack(W, i, j, filters), min_rows(filters[0].size))
    runs, run_length = _runs(window, width, depth)
    y, terms = empty(n_images, *out_size, round_up(len(W), LANES)), finish.terms(len(W))

    def compute(start: int, stop: int) -> None:
        rows, sums = np.empty(_PIXELS, np.int64), scratch("products", ROWS * PANEL)
        _convolve(x, filters, runs, run_length, window.stride, start, stop, terms, y, rows, sums)

    piece = round_up(_PIECE_WORK // filters.size + 1, _PIXELS)
    parallel_pieces(n_images * out_size[0] * out_size[1], piece, compute)
    return y[..., : len(W)]


def _padded(x: Array, window: Window, out_size: Pair) -> Array:
    """With zeros around it, so that every window lies inside."""
    (top, left), (n_images, height, width, depth) = window.pad, x.shape
    bottom, right = (
        max((n - 1) * stride + (size - 1) * dilate + 1, pad + length)
        for n, length, size, stride, pad, dilate in zip(out_size, (height, width), *window)
    )
    if (bottom, right) == (height, width):
        return x
    padded = empty(n_images, bottom, right, depth)
    padded[:, :top] = padded[:, top + height :] = 0
    padded[:, :, :left] = padded[:, :, left + width :] = 0
    inner = padded[:, top : top + height, left : left + width]
    parallel_for(height, lambda i, j: np.copyto(inner[:, i:j], x[:, i:j]), min_rows(x[:, 0].size))
    return padded


@functools.lru_cache(maxsize=256)
def _runs(window: Window, width: int, depth: int) -> tuple[Array, int]:
    """A window's values lie in runs. Returns their starts from its corner, and their length."""
    (n_rows, n_columns), (down, across) = window.size, window.dilate
    columns = np.arange(n_columns if across > 1 else 1)
    starts = (np.arange(n_rows)[:, None] * down * width + columns * across) * depth
    return starts.ravel(), n_columns // len(columns) * depth


@kernel
def _pack(W: Array, start: int, stop: int, filters: Array) -> None:
    """From (outputs, inputs, taps) to (panels, taps, inputs, PANEL)."""
    n_filters, depth, n_taps = len(W), W.shape[1], W.shape[2] * W.shape[3]
    source, target, size = pointer(W), pointer(filters), depth * n_taps
    for panel in range(start, stop):
        first = panel * PANEL
        for c in range(depth):
            for tap in range(n_taps):
                for lane in range(0, PANEL, LANES):
                    at = (first + lane) * size + c * n_taps + tap
                    values = gather(source, at, size, n_filters - first - lane)
                    store(target, first * size + (tap * depth + c) * PANEL + lane, values)


@kernel
def _convolve(
    x: Array,
    filters: Array,
    runs: Array,
    run_length: int,
    stride: Pair,
    start: int,
    stop: int,
    terms: Terms,
    y: Array,
    rows: Array,
    products: Array,
) -> None:
    """The output pixels from `start` to `stop`."""
    (_, height, width, depth), (_, out_height, out_width, n_out) = x.shape, y.shape
    image, weights, result, sums = pointer(x), pointer(filters), pointer(y), pointer(products)
    corners, finish = pointer(rows), open_terms(terms)
    for first in range(start, stop, _PIXELS):
        n_pixels = min(_PIXELS, stop - first)
        for index in range(_PIXELS):  # Spare rows repeat the last.
            line, column = divmod(first + min(index, n_pixels - 1), out_width)
            top = line // out_height * height + line % out_height * stride[0]
            corners[index] = (top * width + column * stride[1]) * depth
        for panel in range(len(filters)):
            for row in range(0, n_pixels, ROWS):
                block = zero_block()
                for run in range(len(runs)):
                    along = ((panel * len(runs) + run) * run_length * PANEL, PANEL)
                    block = multiply(
                        block, image, corners, row, (runs[run], 1), weights, along, run_length
                    )
                store_block(sums, 0, block)
                for index in range(min(ROWS, n_pixels - row)):
                    pixel = (first + row + index) * n_out
                    for c in range(0, min(PANEL, n_out - panel * PANEL), LANES):
                        value = load(sums, index * PANEL + c)
                        store_finished(result, pixel, panel * PANEL + c, value, finish)
