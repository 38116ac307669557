"""3x3 convolution at stride 1 with a quarter of the multiplications: Winograd's F(4x4, 3x3).

Transformed arrays are four times as large, so only the smaller operand is transformed as a whole.
The other goes through in pieces that stay in the cache. `step` is the dilation.
"""

import functools

import numpy as np

from chainer_det.kernels.cpu import winograd_transforms as transforms
from chainer_det.kernels.cpu.arrays import dense, empty, min_rows, pad_channels, round_up, scratch
from chainer_det.kernels.cpu.finishing import Finish, Terms
from chainer_det.kernels.cpu.jit import pointer
from chainer_det.kernels.cpu.pool import Parallel
from chainer_det.kernels.cpu.simd import (
    LANES,
    PANEL,
    ROWS,
    add_block,
    multiply,
    store,
    store_block,
    zero,
    zero_block,
)
from chainer_det.kernels.cpu.winograd_transforms import Spacing
from chainer_det.structures.boxes import Array, Pair

_BLOCK = 48  # The rows of the products that are transformed back together. A multiple of ROWS.
_BLOCK_PLANE = _BLOCK * PANEL + 16
_DEPTH = 64  # The channels of a panel of filters that are transformed at a time.
_CACHED_INPUTS = 1 << 16  # Tiles times channels. Above this, reading so few at a time is slow.
_GRADIENT_TILES = 256  # The tiles that are summed before the filters' gradient is transformed back.
# With fewer tiles or channels than these, the transforms cost more than they save.
MIN_TILES = 16
MIN_CHANNELS = 16


def pays_off(n_images: int, out_size: Pair, in_channels: int, step: int) -> bool:
    n_tiles = len(_tiles(n_images, *out_size, step))
    fills_tiles = 16 * n_tiles <= 3 * n_images * out_size[0] * out_size[1]
    return n_tiles >= MIN_TILES and in_channels >= MIN_CHANNELS and fills_tiles


def convolve(x: Array, W: Array, finish: Finish, pad: Pair, step: int, out_size: Pair) -> Array:
    return _convolve(x, dense(W), False, finish, pad, step, out_size)


def input_gradient(gy: Array, W: Array, pad: Pair, step: int, in_size: Pair) -> Array:
    full_pad = (2 * step - pad[0], 2 * step - pad[1])
    return _convolve(gy, dense(W), True, Finish(), full_pad, step, in_size)


def weight_gradient(x: Array, gy: Array, pad: Pair, step: int) -> Array:
    gW = empty(gy.shape[3], x.shape[3], 3, 3)
    x, gy = pad_channels(x, PANEL), pad_channels(gy, LANES)
    all_tiles, pad = _tiles(*gy.shape[:3], step), (int(pad[0]), int(pad[1]))
    length = -(-len(all_tiles) // -(-len(all_tiles) // _GRADIENT_TILES))
    inputs, grads = (_spacing(length, a.shape[3], in_panels=True) for a in (x, gy))
    of_x, of_gy = empty(36 * inputs[0]), empty(36 * grads[0])
    rows, n_parts = _filter_rows(len(gW), grads[2]), -(-len(gW) // _BLOCK) * x.shape[3] // PANEL
    tile = scratch("tile", 36 * max(x.shape[3], gy.shape[3]))
    products = scratch("products", 36 * _BLOCK_PLANE + 9 * PANEL)
    for start in range(0, len(all_tiles), length):
        tiles = all_tiles[start : start + length]
        least = min_rows(36 * x.shape[3])
        _transform_inputs(len(tiles), least, x, tiles, pad, step, of_x, inputs, tile)
        _transform_gradients(len(tiles), least, gy, tiles, step, of_gy, grads, tile)
        operands = (of_gy, grads, rows, of_x, inputs, len(tiles))
        _add_filter_gradient(n_parts, 1, *operands, start == 0, gW, products, tile)
    return gW


@functools.lru_cache(maxsize=256)
def _spacing(n_rows: int, depth: int, in_panels: bool = False) -> Spacing:
    """Spaces 36 matrices so that neither they nor their rows all fall into one cache set.

    A product that sums over the rows reads them best `in_panels`, each of which is contiguous.
    """
    if in_panels:
        return round_up(round_up(depth, PANEL) * n_rows, 1024) + 80, PANEL, n_rows * PANEL
    row_length = depth + 16 if depth % 64 == 0 else depth
    return round_up(n_rows * row_length, 1024) + 80, row_length, PANEL


def _convolve(
    x: Array, W: Array, backward: bool, finish: Finish, pad: Pair, step: int, out_size: Pair
) -> Array:
    depth, n_out = x.shape[3], W.shape[1 if backward else 0]
    x, tiles = pad_channels(x, LANES), _tiles(len(x), *out_size, step)
    pad = (int(pad[0]), int(pad[1]))
    y, terms = empty(len(x), *out_size, round_up(n_out, LANES)), finish.terms(n_out)
    n_panels, tile = -(-n_out // PANEL), scratch("tile", 36 * x.shape[3])
    if _has_few_tiles(len(tiles), n_out):
        spacing = _spacing(len(tiles), x.shape[3])
        inputs, rows = empty(36 * spacing[0]), _rows(len(tiles), spacing[1])
        _transform_inputs(
            len(tiles), min_rows(36 * depth), x, tiles, pad, step, inputs, spacing, tile
        )
        strip = _DEPTH if len(tiles) * depth <= _CACHED_INPUTS else depth
        filters = scratch("operand", 36 * (strip * PANEL + 16))
        buffers = (filters, scratch("products", 36 * (len(rows) * PANEL + 16)), tile)
        operands: tuple[object, ...] = (inputs, spacing[0], rows, W, backward, depth, tiles, step)
        _compute_panels(n_panels, 1, strip, *operands, terms, y, *buffers)
    else:
        filters, spacing = empty(n_panels, 36 * (depth * PANEL + 16)), _spacing(_BLOCK, x.shape[3])
        _transform_filters(n_panels, min_rows(filters.shape[1]), W, backward, depth, filters, tile)
        inputs = scratch("operand", 36 * spacing[0])
        buffers = (inputs, scratch("products", 36 * _BLOCK_PLANE), tile)
        operands = (x, pad, spacing, _rows(_BLOCK, spacing[1]), filters, depth, tiles, step)
        n_blocks = -(-len(tiles) // ROWS)
        _compute_tiles(n_blocks, 1, *operands, terms, y, *buffers, most=_BLOCK // ROWS)
    return y[..., :n_out]


def _has_few_tiles(n_tiles: int, n_filters: int) -> bool:
    return n_tiles <= n_filters and n_filters >= 4 * PANEL


@functools.lru_cache(maxsize=256)
def _filter_rows(n_filters: int, panel: int) -> Array:
    filters = _rows(n_filters, 1)
    return filters // PANEL * panel + filters % PANEL


@functools.lru_cache(maxsize=256)
def _rows(n_rows: int, row_length: int) -> Array:
    """Where each row starts. The spare rows of the last block repeat the last one."""
    return np.minimum(np.arange(round_up(n_rows, ROWS)), n_rows - 1) * row_length


@functools.lru_cache(maxsize=64)
def _tiles(n_images: int, height: int, width: int, step: int) -> Array:
    """The image, top and left of each 4x4 output tile.

    A dilated convolution is a plain one on each of step x step interleaved grids.
    """

    def starts(length: int) -> Array:
        positions = np.arange(length)
        return positions[positions // step % 4 == 0]

    grid = np.meshgrid(np.arange(n_images), starts(height), starts(width), indexing="ij")
    return np.stack(grid, axis=-1).reshape(-1, 3)


@Parallel
def _transform_inputs(
    start: int,
    stop: int,
    thread: int,
    x: Array,
    tiles: Array,
    pad: Pair,
    step: int,
    out: Array,
    spacing: Spacing,
    tile: Array,
) -> None:
    own = out[start * spacing[1] :]
    transforms.transform_input(x, tiles[start:stop], pad, step, own, spacing, tile[thread])


@Parallel
def _transform_gradients(
    start: int,
    stop: int,
    thread: int,
    gy: Array,
    tiles: Array,
    step: int,
    out: Array,
    spacing: Spacing,
    tile: Array,
) -> None:
    own = out[start * spacing[1] :]
    transforms.transform_output_gradient(gy, tiles[start:stop], step, own, spacing, tile[thread])


@Parallel
def _transform_filters(
    start: int,
    stop: int,
    thread: int,
    W: Array,
    backward: bool,
    depth: int,
    filters: Array,
    tile: Array,
) -> None:
    for panel in range(start, stop):
        out, plane = filters[panel], filters.shape[1] // 36
        transforms.transform_filters(W, backward, panel, (0, depth), out, plane, tile[thread])


@Parallel
def _compute_tiles(
    start: int,
    stop: int,
    thread: int,
    x: Array,
    pad: Pair,
    spacing: Spacing,
    rows: Array,
    filters: Array,
    depth: int,
    tiles: Array,
    step: int,
    terms: Terms,
    y: Array,
    inputs: Array,
    products: Array,
    tile: Array,
) -> None:
    """Transforms a few blocks of ROWS tiles, and multiplies them with all transformed filters."""
    own, filter_plane = tiles[start * ROWS : stop * ROWS], filters.shape[1] // 36
    transforms.transform_input(x, own, pad, step, inputs[thread], spacing, tile[thread])
    a, b, c = pointer(inputs[thread]), pointer(filters), pointer(products[thread])
    starts, partial = pointer(rows), pointer(tile[thread])
    for position in range(36):  # Old values in the spare rows could be slow to multiply.
        for at in range(len(own) * spacing[1], (stop - start) * ROWS * spacing[1], LANES):
            store(a, position * spacing[0] + at, zero())
    for panel in range(len(filters)):
        for position in range(36):
            along_a = (position * spacing[0], 1)
            along_b = ((36 * panel + position) * filter_plane, PANEL)
            for row in range(0, len(own), ROWS):
                block = multiply(zero_block(), a, starts, row, along_a, b, along_b, depth)
                store_block(c, position * _BLOCK_PLANE + row * PANEL, block)
        transforms.transform_output(c, _BLOCK_PLANE, own, step, panel * PANEL, terms, y, partial)


@Parallel
def _compute_panels(
    start: int,
    stop: int,
    thread: int,
    strip: int,
    inputs: Array,
    plane: int,
    rows: Array,
    W: Array,
    backward: bool,
    depth: int,
    tiles: Array,
    step: int,
    terms: Terms,
    y: Array,
    filters: Array,
    products: Array,
    tile: Array,
) -> None:
    """Transforms panels of filters, `strip` channels at a time, and multiplies all tiles."""
    own, starts, partial = filters[thread], pointer(rows), pointer(tile[thread])
    a, b, c = pointer(inputs), pointer(own), pointer(products[thread])
    filter_plane, out_plane = strip * PANEL + 16, len(rows) * PANEL + 16
    for panel in range(start, stop):
        for first in range(0, depth, strip):
            length = min(strip, depth - first)
            channels = (first, first + length)
            transforms.transform_filters(
                W, backward, panel, channels, own, filter_plane, tile[thread]
            )
            is_last = first + length == depth
            ahead = (0, strip) if is_last else (first + strip, first + 2 * strip)
            for position in range(36):
                transforms.prefetch_filters(W, backward, panel + is_last, ahead, position)
                along_a, along_b = (position * plane + first, 1), (position * filter_plane, PANEL)
                for row in range(0, len(tiles), ROWS):
                    block = multiply(zero_block(), a, starts, row, along_a, b, along_b, length)
                    if first:
                        add_block(c, position * out_plane + row * PANEL, block)
                    else:
                        store_block(c, position * out_plane + row * PANEL, block)
        transforms.transform_output(c, out_plane, tiles, step, panel * PANEL, terms, y, partial)


@Parallel
def _add_filter_gradient(
    start: int,
    stop: int,
    thread: int,
    grads: Array,
    grad_spacing: Spacing,
    rows: Array,
    inputs: Array,
    input_spacing: Spacing,
    n_tiles: int,
    is_first: bool,
    gW: Array,
    products: Array,
    tile: Array,
) -> None:
    """The parts from `start` to `stop`. Each is a block of filters and a panel of their inputs."""
    a, b, c, starts = pointer(grads), pointer(inputs), pointer(products[thread]), pointer(rows)
    (n_filters, depth), result, partial = gW.shape[:2], pointer(gW), pointer(tile[thread])
    found = pointer(products[thread, 36 * _BLOCK_PLANE :])
    for part in range(start, stop):
        panel, number = divmod(part, -(-n_filters // _BLOCK))
        first, channel = number * _BLOCK, panel * PANEL
        n_rows = min(_BLOCK, n_filters - first)
        for position in range(36):
            for row in range(
                first + n_rows * position // 36, first + n_rows * (position + 1) // 36
            ):
                transforms.prefetch_run(result, 9 * (row * depth + channel), 9 * PANEL)
            along_a = (position * grad_spacing[0], PANEL)
            along_b = (position * input_spacing[0] + panel * input_spacing[2], PANEL)
            for row in range(0, n_rows, ROWS):
                block = multiply(zero_block(), a, starts, first + row, along_a, b, along_b, n_tiles)
                store_block(c, position * _BLOCK_PLANE + row * PANEL, block)
        for row in range(n_rows):
            transforms.transform_filter_gradient(c, _BLOCK_PLANE, row * PANEL, partial, found)
            for lane in range(min(PANEL, depth - channel)):
                at = 9 * ((first + row) * depth + channel + lane)
                for tap in range(9):
                    value = found[tap * PANEL + lane]
                    result[at + tap] = value if is_first else result[at + tap] + value
