"""The transforms of Winograd's F(4x4, 3x3), in Lavin and Gray's notation.

A transformed array has 36 planes, one for each position in a 6x6 tile, with a row for each tile.
Channel counts are multiples of `LANES`. `tiles` holds the image, top and left of each output tile;
`step` is the dilation. `scratch` holds a tile between the transforms of its columns and its rows.
"""

from chainer_det.kernels.cpu.finishing import Terms, open_terms, store_finished
from chainer_det.kernels.cpu.jit import Pointer, inline, pointer
from chainer_det.kernels.cpu.simd import LANES, PANEL, Vector, gather, load, prefetch, store, zero
from chainer_det.structures.boxes import Array, Pair

Vectors = tuple[Vector, ...]
Spacing = tuple[int, int, int]  # From one plane to the next, from row to row, and panel to panel.


@inline
def _b_transposed(d: Vectors) -> Vectors:
    even, odd = d[4] - 4 * d[2], d[3] - 4 * d[1]
    near, far = d[4] - d[2], 2 * (d[3] - d[1])
    first, last = 4 * d[0] - 5 * d[2] + d[4], 4 * d[1] - 5 * d[3] + d[5]
    return first, even + odd, even - odd, near + far, near - far, last


@inline
def _a_transposed(m: Vectors) -> Vectors:
    sum1, diff1, sum2, diff2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return m[0] + sum1 + sum2, diff1 + 2 * diff2, sum1 + 4 * sum2, diff1 + 8 * diff2 + m[5]


@inline
def _a(y: Vectors) -> Vectors:
    even1, odd1, even2, odd2 = y[0] + y[2], y[1] + y[3], y[0] + 4 * y[2], 2 * y[1] + 8 * y[3]
    return y[0], even1 + odd1, even1 - odd1, even2 + odd2, even2 - odd2, y[3]


@inline
def _g(w: Vectors) -> Vectors:
    even1, odd1 = (-1 / 6) * (w[0] + w[2]), (-1 / 6) * w[1]
    even2, odd2 = (1 / 24) * w[0] + (1 / 6) * w[2], (1 / 12) * w[1]
    return 0.25 * w[0], even1 + odd1, even1 - odd1, even2 + odd2, even2 - odd2, w[2]


@inline
def _g_transposed(u: Vectors) -> Vectors:
    sum1, sum2 = (1 / 6) * (u[1] + u[2]), u[3] + u[4]
    middle = (1 / 6) * (u[2] - u[1]) + (1 / 12) * (u[3] - u[4])
    return 0.25 * u[0] - sum1 + (1 / 24) * sum2, middle, (1 / 6) * sum2 - sum1 + u[5]


@inline
def _load3(base: Pointer, at: int, stride: int) -> Vectors:
    return load(base, at), load(base, at + stride), load(base, at + 2 * stride)


@inline
def _load6(base: Pointer, at: int, stride: int) -> Vectors:
    return _load3(base, at, stride) + _load3(base, at + 3 * stride, stride)


@inline
def _store_all(base: Pointer, at: int, stride: int, vectors: Vectors) -> None:
    for index in range(len(vectors)):
        store(base, at + index * stride, vectors[index])


@inline
def _pixel(image: Pointer, at: int, stride: int, index: int, first: int, end: int) -> Vector:
    """Pixel number `index` along a line, or zeros if it is padding: outside `first` to `end`."""
    return load(image, at + index * stride) if first <= index < end else zero()


@inline
def _pixels4(image: Pointer, at: int, stride: int, first: int, end: int) -> Vectors:
    return (
        _pixel(image, at, stride, 0, first, end),
        _pixel(image, at, stride, 1, first, end),
        _pixel(image, at, stride, 2, first, end),
        _pixel(image, at, stride, 3, first, end),
    )


@inline
def _inside(origin: int, step: int, length: int) -> tuple[int, int]:
    """The range of `i` for which `origin + i * step` lies in the image."""
    return (step - 1 - origin) // step, (length - origin + step - 1) // step


@inline
def _place(spacing: Spacing, row: int, channel: int) -> int:
    return row * spacing[1] + channel // PANEL * spacing[2] + channel % PANEL


@inline
def transform_input(
    x: Array, tiles: Array, pad: Pair, step: int, out: Array, spacing: Spacing, scratch: Array
) -> None:
    _, height, width, depth = x.shape
    image, result, partial = pointer(x), pointer(out), pointer(scratch)
    plane, stride = spacing[0], step * width * depth
    for tile in range(len(tiles)):
        top, left = tiles[tile, 1] - pad[0], tiles[tile, 2] - pad[1]
        first, rows_end = _inside(top, step, height)
        for j in range(6):
            column = left + j * step
            end = rows_end if 0 <= column < width else 0
            at = ((tiles[tile, 0] * height + top) * width + column) * depth
            for c in range(0, depth, LANES):
                rest = (
                    _pixel(image, at + c, stride, 4, first, end),
                    _pixel(image, at + c, stride, 5, first, end),
                )
                pixels = _pixels4(image, at + c, stride, first, end) + rest
                _store_all(partial, j * depth + c, 6 * depth, _b_transposed(pixels))
        for i in range(6):
            for c in range(0, depth, LANES):
                row = _b_transposed(_load6(partial, 6 * i * depth + c, depth))
                _store_all(result, 6 * i * plane + _place(spacing, tile, c), plane, row)


@inline
def transform_output(
    products: Pointer,
    plane: int,
    tiles: Array,
    step: int,
    channel: int,
    terms: Terms,
    y: Array,
    partial: Pointer,
) -> None:
    """One panel of the output's channels, from `channel` on."""
    _, height, width, depth = y.shape
    image, finish = pointer(y), open_terms(terms)
    for tile in range(len(tiles)):
        top, left = tiles[tile, 1], tiles[tile, 2]
        n_rows, n_columns = _inside(top, step, height)[1], _inside(left, step, width)[1]
        for c in range(0, min(PANEL, depth - channel), LANES):
            for j in range(6):
                column = _a_transposed(_load6(products, j * plane + tile * PANEL + c, 6 * plane))
                _store_all(partial, j * LANES, 6 * LANES, column)
            for i in range(min(4, n_rows)):
                at = ((tiles[tile, 0] * height + top + i * step) * width + left) * depth
                row = _a_transposed(_load6(partial, 6 * i * LANES, LANES))
                for j in range(4):
                    if j < n_columns:
                        store_finished(image, at + j * step * depth, channel + c, row[j], finish)


@inline
def transform_output_gradient(
    gy: Array, tiles: Array, step: int, out: Array, spacing: Spacing, scratch: Array
) -> None:
    (_, height, width, depth), plane = gy.shape, spacing[0]
    image, result, partial = pointer(gy), pointer(out), pointer(scratch)
    for tile in range(len(tiles)):
        top, left = tiles[tile, 1], tiles[tile, 2]
        rows_end = _inside(top, step, height)[1]
        for j in range(4):
            column = left + j * step
            end = rows_end if column < width else 0
            at = ((tiles[tile, 0] * height + top) * width + column) * depth
            for c in range(0, depth, LANES):
                pixels = _pixels4(image, at + c, step * width * depth, 0, end)
                _store_all(partial, j * depth + c, 4 * depth, _a(pixels))
        for i in range(6):
            for c in range(0, depth, LANES):
                row = _a(_pixels4(partial, 4 * i * depth + c, depth, 0, 4))
                _store_all(result, 6 * i * plane + _place(spacing, tile, c), plane, row)


@inline
def transform_filters(
    W: Array, backward: bool, panel: int, channels: Pair, out: Array, plane: int, scratch: Array
) -> None:
    """One panel of outputs, for some input `channels`: each plane of `out` is (inputs, PANEL).

    For the `backward` pass, inputs and outputs change places, and the filters are turned around.
    """
    source, result, partial = pointer(W), pointer(out), pointer(scratch)
    n_out, along, across = W.shape[0], 9, 9 * W.shape[1]
    if backward:
        n_out, along, across = W.shape[1], across, along
    first = panel * PANEL
    for c in range(channels[0], channels[1]):
        if backward and channels[0] == 0:  # The processor does not foresee such long steps.
            prefetch_run(source, (c + 6) * along + first * across, 9 * PANEL)
        for lane in range(0, PANEL, LANES):
            at = c * along + (first + lane) * across
            taps, step = (at + 8, -1) if backward else (at, 1)
            n_lanes = n_out - first - lane
            for j in range(3):
                column = (
                    gather(source, taps + j * step, across, n_lanes),
                    gather(source, taps + (j + 3) * step, across, n_lanes),
                    gather(source, taps + (j + 6) * step, across, n_lanes),
                )
                _store_all(partial, j * LANES, 3 * LANES, _g(column))
            for i in range(6):
                row = _g(_load3(partial, 3 * i * LANES, LANES))
                _store_all(result, 6 * i * plane + (c - channels[0]) * PANEL + lane, plane, row)


@inline
def prefetch_run(base: Pointer, start: int, length: int) -> None:
    for at in range(start, start + length + 15, 16):
        prefetch(base, at)


@inline
def prefetch_filters(W: Array, backward: bool, panel: int, channels: Pair, share: int) -> None:
    """Starts to fetch one of 36 shares of what `transform_filters` will read."""
    rows, columns = (panel * PANEL, (panel + 1) * PANEL), channels
    if backward:
        rows, columns = columns, rows
    n_rows = rows[1] - rows[0]
    for row in range(rows[0] + n_rows * share // 36, rows[0] + n_rows * (share + 1) // 36):
        prefetch_run(pointer(W), 9 * (row * W.shape[1] + columns[0]), 9 * (columns[1] - columns[0]))


@inline
def transform_filter_gradient(
    products: Pointer, plane: int, at: int, partial: Pointer, taps: Pointer
) -> None:
    """For one filter and a panel of its inputs. `taps` becomes (9, PANEL)."""
    for c in range(0, PANEL, LANES):
        for j in range(6):
            column = _g_transposed(_load6(products, j * plane + at + c, 6 * plane))
            _store_all(partial, j * LANES, 6 * LANES, column)
        for i in range(3):
            row = _g_transposed(_load6(partial, 6 * i * LANES, LANES))
            _store_all(taps, 3 * i * PANEL + c, PANEL, row)
