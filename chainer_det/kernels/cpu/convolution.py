"""2-D convolution of NHWC arrays with Chainer's OIHW filters, and both its gradients.

Where Winograd's method does not suit, gradients are matrix products with patches, in blocks.
"""

import numpy as np

from chainer_det.kernels.cpu import direct, winograd
from chainer_det.kernels.cpu.arrays import dense, empty, matmul
from chainer_det.kernels.cpu.finishing import Finish
from chainer_det.kernels.cpu.jit import inline, kernel, pointer
from chainer_det.kernels.window import Window
from chainer_det.runtime.threads import parallel_for, serial_blas
from chainer_det.structures.boxes import Array, Pair

_BLOCK_VALUES = 1 << 17  # A block of patches that fits a core's cache.


def convolve(x: Array, W: Array, finish: Finish, window: Window, out_size: Pair) -> Array:
    if _suits_winograd(window, len(x), out_size, x.shape[3]):
        return winograd.convolve(x, W, finish, window.pad, window.dilate[0], out_size)
    return direct.convolve(x, W, finish, window, out_size)


def input_gradient(gy: Array, W: Array, window: Window, in_size: Pair) -> Array:
    n_images, out_height, out_width, n_filters = gy.shape
    if _suits_winograd(window, n_images, in_size, W.shape[1]):
        return winograd.input_gradient(gy, W, window.pad, window.dilate[0], in_size)
    with serial_blas():
        gx = empty(n_images, *in_size, W.shape[1])
        rows, filters = gy.reshape(-1, n_filters), _filter_rows(W)
        if window.is_pointwise():
            matmul(rows, filters, gx.reshape(len(rows), -1))
            return gx
        per_image = out_height * out_width

        def run(start: int, stop: int) -> None:
            # Patches overlap, so a thread owns whole images.
            gx[start:stop] = 0
            for block in _blocks((stop - start) * per_image, filters.shape[1]):
                patches = matmul(rows[start * per_image :][block], filters)
                _add_patches(
                    patches, block.start, out_height, out_width, window.flat(), gx[start:stop]
                )

        parallel_for(n_images, run)
        return gx


def weight_gradient(x: Array, gy: Array, window: Window) -> Array:
    out_size, n_filters, depth = (gy.shape[1], gy.shape[2]), gy.shape[3], x.shape[3]
    if _suits_winograd(window, len(x), out_size, depth):
        return winograd.weight_gradient(x, gy, window.pad, window.dilate[0])
    with serial_blas():
        rows = gy.reshape(-1, n_filters)
        blocks = _blocks(len(rows), window.size[0] * window.size[1] * depth)
        sums: dict[int, Array] = {}

        def run(start: int, stop: int) -> None:
            for block in blocks[start:stop]:
                product = matmul(rows[block].T, _patches(x, window, out_size, block))
                sums[start] = (
                    np.add(sums[start], product, out=product) if start in sums else product
                )

        parallel_for(len(blocks), run)
        total, *others = (sums[start] for start in sorted(sums))
        for other in others:
            total += other
        return dense(total.reshape(n_filters, *window.size, depth).transpose(0, 3, 1, 2))


def _suits_winograd(window: Window, n_images: int, out_size: Pair, in_channels: int) -> bool:
    dilation = window.dilate[0]
    fits = (window.size, window.stride, window.dilate) == ((3, 3), (1, 1), (dilation, dilation))
    return fits and winograd.pays_off(n_images, out_size, in_channels, dilation)


def _filter_rows(W: Array) -> Array:
    return dense(W.transpose(0, 2, 3, 1)).reshape(len(W), -1)


def _blocks(n_rows: int, row_length: int) -> list[slice]:
    """Nearly equal ranges of rows, and an even number of them if more than one."""
    n_blocks = -(-n_rows // max(512, _BLOCK_VALUES // row_length))
    n_blocks += n_blocks % 2 if n_blocks > 1 else 0
    return [slice(n_rows * i // n_blocks, n_rows * (i + 1) // n_blocks) for i in range(n_blocks)]


def _patches(x: Array, window: Window, out_size: Pair, block: slice) -> Array:
    """One row for each output pixel in `block`: the input values under the window."""
    if window.is_pointwise():
        return x.reshape(-1, x.shape[3])[block]
    patches = empty(block.stop - block.start, window.size[0] * window.size[1] * x.shape[3])
    _copy_patches(x, block.start, *out_size, window.flat(), patches)
    return patches


@inline
def _window_corner(
    pixel: int, out_height: int, out_width: int, window: tuple[int, ...]
) -> tuple[int, ...]:
    """The image, top and left of the window for an output pixel."""
    line, column = divmod(pixel, out_width)
    image, row = divmod(line, out_height)
    return image, row * window[2] - window[4], column * window[3] - window[5]


@kernel
def _copy_patches(
    x: Array, first: int, out_height: int, out_width: int, window: tuple[int, ...], patches: Array
) -> None:
    """Fill `patches` for the output pixels from `first` on. `window` is `Window.flat()`."""
    _, height, width, depth = x.shape
    source, target = pointer(x), pointer(patches)
    at, span = 0, window[1] * depth
    for pixel in range(first, first + len(patches)):
        image, top, left = _window_corner(pixel, out_height, out_width, window)
        contiguous = window[7] == 1 and left >= 0 and left + window[1] <= width
        for i in range(window[0]):
            row = top + i * window[6]
            line = (image * height + row) * width
            if contiguous and 0 <= row < height:
                for c in range(span):
                    target[at + c] = source[(line + left) * depth + c]
                at += span
                continue
            for j in range(window[1]):
                column = left + j * window[7]
                if 0 <= row < height and 0 <= column < width:
                    for c in range(depth):
                        target[at + c] = source[(line + column) * depth + c]
                else:
                    for c in range(depth):
                        target[at + c] = 0
                at += depth


@kernel
def _add_patches(
    patches: Array, first: int, out_height: int, out_width: int, window: tuple[int, ...], x: Array
) -> None:
    """The reverse of `_copy_patches`: add each patch onto the pixels of `x` under its window."""
    _, height, width, depth = x.shape
    source, target = pointer(patches), pointer(x)
    at = 0
    for pixel in range(first, first + len(patches)):
        image, top, left = _window_corner(pixel, out_height, out_width, window)
        for i in range(window[0]):
            for j in range(window[1]):
                row, column = top + i * window[6], left + j * window[7]
                if 0 <= row < height and 0 <= column < width:
                    start = ((image * height + row) * width + column) * depth
                    for c in range(depth):
                        target[start + c] += source[at + c]
                at += depth
