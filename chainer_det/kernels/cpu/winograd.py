"""3x3 convolution at stride 1 with a quarter of the multiplications: Winograd's F(4x4, 3x3).

Transformed arrays are four times as large, so only the smaller operand is transformed as a whole.
The other goes through in pieces that stay in the cache. `step` is the dilation.
"""

import functools

import numpy as np

from chainer_det.kernels.cpu import winograd_transforms as transforms
from chainer_det.kernels.cpu.arrays import dense, empty, min_rows, pad_channels, round_up, scratch
from chainer_det.kernels.cpu.finishing import Finish, Terms
from chainer_det.kernels.cpu.jit import kernel, pointer
from chainer_det.kernels.cpu.simd import LANES, PANEL, ROWS, multiply, store_block, zero_block
from chainer_det.kernels.cpu.winograd_transforms import Spacing
from chainer_det.runtime.threads import available_threads, parallel_for, parallel_pieces
from chainer_det.structures.boxes import Array, Pair

_BLOCK = 48  # The rows of the products that are transformed back together. A multiple of ROWS.
_BLOCK_PLANE = _BLOCK * PANEL + 16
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
    all_tiles = _tiles(*gy.shape[:3], step)
    length = -(-len(all_tiles) // -(-len(all_tiles) // _GRADIENT_TILES))
    inputs, grads = (_Planes(length, a.shape[3], in_panels=True) for a in (x, gy))
    filters, n_blocks = _rows(len(gW), 1), -(-len(gW) // _BLOCK)
    rows = filters // PANEL * grads.panel + filters % PANEL

    def add(tiles: Array, is_first: bool) -> None:
        def transform(i: int, j: int) -> None:
            tile = scratch("tile", 36 * max(x.shape[3], gy.shape[3]))
            transforms.transform_input(x, tiles[i:j], pad, step, *inputs.from_row(i), tile)
            transforms.transform_output_gradient(gy, tiles[i:j], step, *grads.from_row(i), tile)

        def compute(i: int, j: int) -> None:
            operands = (*grads.from_row(0), rows, *inputs.from_row(0), len(tiles))
            _add_filter_gradient(
                *operands, i, j, is_first, gW, *_scratch(), scratch("taps", 9 * PANEL)
            )

        parallel_for(len(tiles), transform, min_rows(36 * (x.shape[3] + gy.shape[3])))
        n_parts = n_blocks * x.shape[3] // PANEL
        parallel_pieces(n_parts, _piece(n_parts, 1, n_blocks), compute)

    for start in range(0, len(all_tiles), length):
        add(all_tiles[start : start + length], start == 0)
    return gW


class _Planes:
    """36 matrices, spaced so that neither they nor their rows all fall into one cache set.

    A product that sums over the rows reads them best `in_panels`, each of which is contiguous.
    """

    def __init__(self, n_rows: int, depth: int, in_panels: bool = False) -> None:
        if in_panels:
            self.row_length, self.panel = PANEL, n_rows * PANEL
            size = round_up(depth, PANEL) * n_rows
        else:
            self.row_length, self.panel = depth + 16 if depth % 64 == 0 else depth, PANEL
            size = n_rows * self.row_length
        self.plane = round_up(size, 1024) + 80
        self.values = empty(36 * self.plane)

    def from_row(self, row: int) -> tuple[Array, Spacing]:
        return self.values[row * self.row_length :], (self.plane, self.row_length, self.panel)


def _convolve(
    x: Array, W: Array, backward: bool, finish: Finish, pad: Pair, step: int, out_size: Pair
) -> Array:
    depth, n_out = x.shape[3], W.shape[1 if backward else 0]
    x, tiles = pad_channels(x, LANES), _tiles(len(x), *out_size, step)
    y, terms = empty(len(x), *out_size, round_up(n_out, LANES)), finish.terms(n_out)
    n_panels, plane = -(-n_out // PANEL), depth * PANEL + 16

    def transform_filters(start: int, stop: int, filters: Array) -> Array:
        for panel, out in zip(range(start, stop), filters):
            transforms.transform_filters(
                W, backward, panel, out, plane, scratch("tile", 18 * LANES)
            )
        return filters

    def transform_input(start: int, stop: int, out: Array, spacing: Spacing) -> None:
        tile = scratch("tile", 36 * x.shape[3])
        transforms.transform_input(x, tiles[start:stop], pad, step, out, spacing, tile)

    def compute(inputs: _Planes, own: Array, filters: Array, first_panel: int) -> None:
        operands = (inputs.values, inputs.plane, _rows(len(own), inputs.row_length), filters, depth)
        _compute_outputs(*operands, own, step, first_panel, terms, y, *_scratch())

    def compute_panel(start: int, stop: int) -> None:
        compute(all_inputs, tiles, transform_filters(start, stop, empty(1, 36 * plane)), start)

    def compute_tiles(start: int, stop: int) -> None:
        inputs = _Planes(stop - start, x.shape[3])
        transform_input(start, stop, *inputs.from_row(0))
        compute(inputs, tiles[start:stop], all_filters, 0)

    if _has_few_tiles(len(tiles), n_out):
        all_inputs = _Planes(len(tiles), x.shape[3])
        parallel_for(
            len(tiles),
            lambda i, j: transform_input(i, j, *all_inputs.from_row(i)),
            min_rows(36 * depth),
        )
        parallel_pieces(n_panels, 1, compute_panel)
    else:
        all_filters = empty(n_panels, 36 * plane)
        parallel_for(
            n_panels, lambda i, j: transform_filters(i, j, all_filters[i:j]), min_rows(36 * plane)
        )
        parallel_pieces(len(tiles), _piece(len(tiles), ROWS, _BLOCK), compute_tiles)
    return y[..., :n_out]


def _has_few_tiles(n_tiles: int, n_filters: int) -> bool:
    return n_tiles <= n_filters and n_filters >= 4 * PANEL


def _piece(n_items: int, multiple: int, most: int) -> int:
    """A size that gives each thread as many pieces. It does not change any result."""
    n_pieces = round_up(-(-n_items // most), available_threads())
    return round_up(-(-n_items // n_pieces), multiple)


def _scratch() -> tuple[Array, Array]:
    return scratch("products", 36 * _BLOCK_PLANE), scratch("tile", 36 * LANES)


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


@kernel
def _compute_outputs(
    inputs: Array,
    plane: int,
    rows: Array,
    filters: Array,
    depth: int,
    tiles: Array,
    step: int,
    first_panel: int,
    terms: Terms,
    y: Array,
    products: Array,
    partial: Array,
) -> None:
    """For these tiles, and the panels of output channels that `filters` holds."""
    a, b, c, starts = pointer(inputs), pointer(filters), pointer(products), pointer(rows)
    filter_plane = filters.shape[1] // 36
    for first in range(0, len(tiles), _BLOCK):
        own = tiles[first : first + _BLOCK]
        for panel in range(len(filters)):
            for position in range(36):
                along_a = (position * plane, 1)
                along_b = ((36 * panel + position) * filter_plane, PANEL)
                for row in range(0, len(own), ROWS):
                    block = multiply(
                        zero_block(), a, starts, first + row, along_a, b, along_b, depth
                    )
                    store_block(c, position * _BLOCK_PLANE + row * PANEL, block)
            channel = (first_panel + panel) * PANEL
            transforms.transform_output(
                c, _BLOCK_PLANE, own, step, channel, terms, y, pointer(partial)
            )


@kernel
def _add_filter_gradient(
    grads: Array,
    grad_spacing: Spacing,
    rows: Array,
    inputs: Array,
    input_spacing: Spacing,
    n_tiles: int,
    start: int,
    stop: int,
    is_first: bool,
    gW: Array,
    products: Array,
    partial: Array,
    taps: Array,
) -> None:
    """The parts from `start` to `stop`. Each is a block of filters and a panel of their inputs."""
    a, b, c, starts = pointer(grads), pointer(inputs), pointer(products), pointer(rows)
    (n_filters, depth), result, found = gW.shape[:2], pointer(gW), pointer(taps)
    for part in range(start, stop):
        panel, number = divmod(part, -(-n_filters // _BLOCK))
        first, channel = number * _BLOCK, panel * PANEL
        n_rows = min(_BLOCK, n_filters - first)
        for position in range(36):
            along_a = (position * grad_spacing[0], PANEL)
            along_b = (position * input_spacing[0] + panel * input_spacing[2], PANEL)
            for row in range(0, n_rows, ROWS):
                block = multiply(zero_block(), a, starts, first + row, along_a, b, along_b, n_tiles)
                store_block(c, position * _BLOCK_PLANE + row * PANEL, block)
        for row in range(n_rows):
            transforms.transform_filter_gradient(
                c, _BLOCK_PLANE, row * PANEL, pointer(partial), found
            )
            for lane in range(min(PANEL, depth - channel)):
                at = 9 * ((first + row) * depth + channel + lane)
                for tap in range(9):
                    value = found[tap * PANEL + lane]
                    result[at + tap] = value if is_first else result[at + tap] + value
