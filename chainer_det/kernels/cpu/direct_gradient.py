"""The gradient of a convolution's filters, as the product of `gy` with the image's windows.

A part of the work is a slab of the pixels, a block of the filters and a panel of a window's values.
"""

import functools

import numpy as np

from chainer_det.kernels.cpu.arrays import empty, min_rows, round_up, scratch
from chainer_det.kernels.cpu.direct import padded_for, window_runs
from chainer_det.kernels.cpu.jit import Pointer, inline, pointer
from chainer_det.kernels.cpu.pool import Parallel
from chainer_det.kernels.cpu.simd import (
    LANES,
    PANEL,
    ROWS,
    add_block,
    gather,
    load,
    multiply,
    store,
    zero,
    zero_block,
)
from chainer_det.kernels.window import Window
from chainer_det.structures.boxes import Array

_FILTERS = 192  # In a block. A multiple of ROWS and of PANEL.
_PIXELS = 128  # A panel of so many stays in the first cache.
_SLAB = 512  # The pixels of a slab, if the filters are small enough to have a copy for each.
_MAX_COPIES = 1 << 19  # In values.


def weight_gradient(x: Array, gy: Array, window: Window) -> Array:
    out_size, n_filters, depth = (gy.shape[1], gy.shape[2]), gy.shape[3], x.shape[3]
    x, n_pixels = padded_for(x, window, out_size), gy.size // n_filters
    panels, places = _panels(window, x.shape[2], depth)
    n_taps, n_blocks = window.size[0] * window.size[1], -(-n_filters // _FILTERS)
    # The slabs follow from the shapes alone, so any number of threads gives one result.
    n_slabs = max(min(n_pixels // _SLAB, _MAX_COPIES // (n_filters * depth * n_taps)), 1)
    packed = empty(-(-n_pixels // _PIXELS), -(-n_filters // PANEL), _PIXELS, PANEL)
    _pack(len(packed), min_rows(packed[0].size), gy, packed)
    gW = empty(n_slabs, n_filters, depth, *window.size)
    geometry = (*out_size, int(window.stride[0]), int(window.stride[1]))
    buffer = scratch("products", (_PIXELS + _FILTERS) * PANEL)
    operands = (x, geometry, panels, places, packed, _rows(n_filters), gW, buffer)
    _multiply(
        n_slabs * n_blocks * len(panels), min_rows(n_pixels * n_filters // n_slabs), *operands
    )
    return gW.sum(axis=0) if n_slabs > 1 else gW[0]


@functools.lru_cache(maxsize=256)
def _panels(window: Window, width: int, depth: int) -> tuple[Array, Array]:
    """Returns each panel's start in the window and its length, and its values' places in a filter.

    Panels of the same channels follow each other, since they write to the same cache lines.
    """
    (runs, length), n_taps = window_runs(window, width, depth), window.size[0] * window.size[1]
    offsets = np.arange(0, length, PANEL)
    starts, firsts = (runs.T[:, :, None] + offsets).reshape(2, -1)
    lengths = np.tile(np.minimum(length - offsets, PANEL), len(runs))
    tap, channel = np.divmod(firsts[:, None] + np.arange(PANEL), depth)
    order = np.argsort(channel[:, 0], kind="stable")
    return np.stack([starts, lengths], axis=1)[order], (channel * n_taps + tap)[order]


@functools.lru_cache(maxsize=256)
def _rows(n_filters: int) -> Array:
    """Where each filter's gradients start among those of `_PIXELS`. Spare rows repeat the last."""
    filters = np.minimum(np.arange(round_up(n_filters, ROWS)), n_filters - 1)
    return filters // PANEL * _PIXELS * PANEL + filters % PANEL


@inline
def _copy_panel(source: Pointer, at: int, length: int, target: Pointer, to: int) -> None:
    for lane in range(0, PANEL, LANES):
        if length - lane >= LANES:
            store(target, to + lane, load(source, at + lane))
        else:
            store(target, to + lane, gather(source, at + lane, 1, length - lane))


@Parallel
def _pack(start: int, stop: int, thread: int, gy: Array, packed: Array) -> None:
    source, target, n_filters, n_panels = pointer(gy), pointer(packed), gy.shape[3], packed.shape[1]
    for pixel in range(start * _PIXELS, min(stop * _PIXELS, gy.size // n_filters)):
        for panel in range(n_panels):
            to = ((pixel // _PIXELS * n_panels + panel) * _PIXELS + pixel % _PIXELS) * PANEL
            first = panel * PANEL
            _copy_panel(source, pixel * n_filters + first, n_filters - first, target, to)


@Parallel
def _multiply(
    start: int,
    stop: int,
    thread: int,
    x: Array,
    geometry: tuple[int, ...],
    panels: Array,
    places: Array,
    packed: Array,
    rows: Array,
    gW: Array,
    buffer: Array,
) -> None:
    """`geometry` is the output's size and the stride."""
    (n_images, height, width, depth), (out_height, out_width, down, across) = x.shape, geometry
    image, grads, starts, result = pointer(x), pointer(packed), pointer(rows), pointer(gW)
    values, sums = pointer(buffer[thread]), pointer(buffer[thread, _PIXELS * PANEL :])
    (n_slabs, n_filters), size = gW.shape[:2], gW.shape[2] * gW.shape[3] * gW.shape[4]
    for part in range(start, stop):
        rest, panel = divmod(part, len(panels))
        slab, block = divmod(rest, -(-n_filters // _FILTERS))
        first, offset, length = block * _FILTERS, panels[panel, 0], panels[panel, 1]
        n_rows = min(_FILTERS, n_filters - first)
        for at in range(0, (n_rows + ROWS - 1) // ROWS * ROWS * PANEL, LANES):
            store(sums, at, zero())
        for group in range(len(packed) * slab // n_slabs, len(packed) * (slab + 1) // n_slabs):
            n_pixels = min(_PIXELS, n_images * out_height * out_width - group * _PIXELS)
            line, column = divmod(group * _PIXELS, out_width)
            number, row = divmod(line, out_height)
            for pixel in range(n_pixels):
                corner = ((number * height + row * down) * width + column * across) * depth
                _copy_panel(image, corner + offset, length, values, pixel * PANEL)
                column += 1
                if column == out_width:
                    column, row = 0, row + 1
                    if row == out_height:
                        row, number = 0, number + 1
            along = (group * packed.shape[1] * _PIXELS * PANEL, PANEL)
            for row in range(0, n_rows, ROWS):
                product = multiply(
                    zero_block(), grads, starts, first + row, along, values, (0, PANEL), n_pixels
                )
                add_block(sums, row * PANEL, product)
        for row in range(n_rows):
            at = (slab * n_filters + first + row) * size
            for lane in range(length):
                result[at + places[panel, lane]] = sums[row * PANEL + lane]
