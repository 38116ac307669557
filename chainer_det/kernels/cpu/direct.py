"""Convolution and its input's gradient as matrix products with rows straight from the image."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from chainer_det.kernels.cpu.arrays import dense, empty, min_rows, round_up, scratch
from chainer_det.kernels.cpu.finishing import Finish, Terms, open_terms, store_finished
from chainer_det.kernels.cpu.jit import integers, pointer
from chainer_det.kernels.cpu.pool import Parallel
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
from chainer_det.structures.boxes import Array, Pair

_PIXELS = 48  # These meet all filters while they are in the cache. A multiple of ROWS.


class _Grid(NamedTuple):
    """Output pixels that all meet the same taps. The two corners are those of the first pixel."""

    runs: Array  # For each run of values: where it starts in the window, and in a filter.
    run_length: int
    size: Pair
    in_corner: Pair
    in_step: Pair
    out_corner: Pair
    out_step: Pair


def convolve(x: Array, W: Array, finish: Finish, window: Window, out_size: Pair) -> Array:
    x = padded_for(x, window, out_size)
    runs, run_length = window_runs(window, *x.shape[2:])
    grid = _Grid(runs, run_length, out_size, (0, 0), window.stride, (0, 0), (1, 1))
    return _convolve(x, dense(W), False, finish, [grid], out_size)


def input_gradient(gy: Array, W: Array, window: Window, in_size: Pair) -> Array:
    """With a stride, the input falls into interleaved grids, and each meets some of the taps."""
    before, size, grids = _backward_grids(window, gy.shape[1:], in_size)
    return _convolve(_padded(gy, before, size), dense(W), True, Finish(), grids, in_size)


def padded_for(x: Array, window: Window, out_size: Pair) -> Array:
    """With zeros around it, so that every window lies inside."""
    bottom, right = (
        max((n - 1) * stride + (size - 1) * dilate + 1, pad + length)
        for n, length, size, stride, pad, dilate in zip(out_size, x.shape[1:], *window)
    )
    return _padded(x, window.pad, (bottom, right))


@functools.lru_cache(maxsize=256)
def window_runs(window: Window, width: int, depth: int) -> tuple[Array, int]:
    """A window's values lie in runs. Returns the `runs` and the `run_length` of a `_Grid`."""
    (n_rows, n_columns), (down, across) = window.size, window.dilate
    columns = np.arange(n_columns if across > 1 else 1)
    starts = (np.arange(n_rows)[:, None] * down * width + columns * across) * depth
    length = n_columns // len(columns) * depth
    return np.stack([starts.ravel(), np.arange(starts.size) * length], axis=1), length


def _padded(x: Array, before: Pair, size: Pair) -> Array:
    if size == x.shape[1:3]:
        return x
    padded = empty(len(x), *size, x.shape[3])
    _pad(len(x) * size[0], min_rows(padded[0, 0].size), x, int(before[0]), int(before[1]), padded)
    return padded


@functools.lru_cache(maxsize=256)
def _backward_grids(
    window: Window, shape: tuple[int, ...], in_size: Pair
) -> tuple[Pair, Pair, list[_Grid]]:
    """`shape` is one image's `gy`. Returns its padding before, its padded size, and the grids."""
    axes, before, size = [], [], []
    for length, n_out, n_taps, stride, pad, dilate in zip(in_size, shape, *window):
        # For each grid: its start and length, and its taps with the places that they read in `gy`.
        phases = []
        for start in range(min(stride, length)):
            places = (divmod(start + pad - tap * dilate, stride) for tap in range(n_taps))
            taps = [(tap, place) for tap, (place, between) in enumerate(places) if not between]
            phases.append((start, len(range(start, length, stride)), taps))
        spans = [(place, place + n) for _, n, taps in phases for _, place in taps]
        first, end = min([0, *(a for a, _ in spans)]), max([n_out, *(b for _, b in spans)])
        axes.append(phases)
        before.append(-first)
        size.append(end - first)
    grids, depth, corner = [], shape[2], (before[0], before[1])
    for (top, height, rows), (left, width, columns) in itertools.product(*axes):
        runs = [
            ((y * size[1] + x) * depth, (i * window.size[1] + j) * depth)
            for (i, y), (j, x) in itertools.product(rows, columns)
        ]
        table = np.array(runs, np.int64).reshape(-1, 2)
        grids.append(
            _Grid(table, depth, (height, width), corner, (1, 1), (top, left), window.stride)
        )
    return corner, (size[0], size[1]), grids


def _convolve(
    x: Array, W: Array, backward: bool, finish: Finish, grids: list[_Grid], out_size: Pair
) -> Array:
    n_out, depth = W.shape[1 if backward else 0], x.shape[3]
    filters = empty(-(-n_out // PANEL), *W.shape[2:], depth, PANEL)
    _pack(len(filters), min_rows(filters[0].size), W, backward, filters)
    y, terms = empty(len(x), *out_size, round_up(n_out, LANES)), finish.terms(n_out)
    for runs, length, *pairs in grids:
        n_blocks = -(-len(x) * pairs[0][0] * pairs[0][1] // ROWS)
        # With many filters, a smaller piece would spend its time on reading them.
        least = max(4, min_rows(n_out * (len(runs) * length // 16 + 1) * ROWS))
        geometry = tuple(int(number) for pair in pairs for number in pair)
        buffer = scratch("products", ROWS * PANEL + 4 * _PIXELS)
        _multiply(n_blocks, least, x, filters, runs, length, geometry, terms, y, buffer)
    return y[..., :n_out]


@Parallel
def _pad(start: int, stop: int, thread: int, x: Array, top: int, left: int, out: Array) -> None:
    (_, height, width, depth), length = x.shape, out.shape[2] * out.shape[3]
    for line in range(start, stop):
        image, row = divmod(line, out.shape[1])
        target, first, end = pointer(out[image, row]), 0, 0
        if 0 <= row - top < height:
            source, first, end = pointer(x[image, row - top]), left * depth, (left + width) * depth
            for i in range(end - first):
                target[first + i] = source[i]
        for i in range(first):
            target[i] = 0
        for i in range(end, length):
            target[i] = 0


@Parallel
def _pack(start: int, stop: int, thread: int, W: Array, backward: bool, filters: Array) -> None:
    """From (outputs, inputs, taps) to (panels, taps, inputs, PANEL). `backward` swaps the two."""
    source, target, n_taps = pointer(W), pointer(filters), W.shape[2] * W.shape[3]
    n_out, depth, along, across = W.shape[0], W.shape[1], n_taps, n_taps * W.shape[1]
    if backward:
        n_out, depth, along, across = depth, n_out, across, along
    for panel in range(start, stop):
        first = panel * PANEL
        for c in range(depth):
            for tap in range(n_taps):
                for lane in range(0, PANEL, LANES):
                    at = (first + lane) * across + c * along + tap
                    values = gather(source, at, across, n_out - first - lane)
                    store(target, ((panel * n_taps + tap) * depth + c) * PANEL + lane, values)


@Parallel
def _multiply(
    start: int,
    stop: int,
    thread: int,
    x: Array,
    filters: Array,
    runs: Array,
    run_length: int,
    geometry: tuple[int, ...],
    terms: Terms,
    y: Array,
    buffer: Array,
) -> None:
    """For blocks of ROWS pixels of a `_Grid`, whose five pairs are the `geometry`."""
    height, width, in_top, in_left, in_down, in_across, top, left, down, across = geometry
    image, weights, result = pointer(x), pointer(filters), pointer(y)
    (_, in_height, in_width, depth), (n_images, out_height, out_width, n_out) = x.shape, y.shape
    sums, finish = pointer(buffer[thread]), open_terms(terms)
    corners = integers(pointer(buffer[thread, ROWS * PANEL :]))
    end, panel_size = min(stop * ROWS, n_images * height * width), filters.size // len(filters)
    for first in range(start * ROWS, end, _PIXELS):
        n_pixels = min(_PIXELS, end - first)
        for index in range(_PIXELS):  # Spare rows repeat the last.
            line, column = divmod(first + min(index, n_pixels - 1), width)
            number, row = divmod(line, height)
            line = number * in_height + in_top + row * in_down
            corners[index] = (line * in_width + in_left + column * in_across) * depth
            line = number * out_height + top + row * down
            corners[_PIXELS + index] = (line * out_width + left + column * across) * n_out
        for panel in range(len(filters)):
            for row in range(0, n_pixels, ROWS):
                block = zero_block()
                for run in range(len(runs)):
                    along = (panel * panel_size + runs[run, 1] * PANEL, PANEL)
                    block = multiply(
                        block, image, corners, row, (runs[run, 0], 1), weights, along, run_length
                    )
                store_block(sums, 0, block)
                for index in range(min(ROWS, n_pixels - row)):
                    pixel = corners[_PIXELS + row + index]
                    for c in range(0, min(PANEL, n_out - panel * PANEL), LANES):
                        value = load(sums, index * PANEL + c)
                        store_finished(result, pixel, panel * PANEL + c, value, finish)
