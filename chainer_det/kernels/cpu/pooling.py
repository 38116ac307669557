"""Max pooling and upsampling of NHWC arrays. `argmax` holds each maximum's place in its window."""

import numpy as np

from chainer_det.kernels.cpu.arrays import empty, min_rows
from chainer_det.kernels.cpu.jit import pointer
from chainer_det.kernels.cpu.pool import Parallel
from chainer_det.kernels.window import Window
from chainer_det.structures.boxes import Array, Pair

MAX_WINDOW = 256  # Positions are stored in a byte.


def max_pool(x: Array, window: Window, out_size: Pair) -> tuple[Array, Array]:
    y = empty(len(x), *out_size, x.shape[3])
    argmax = np.empty(y.shape, np.uint8)
    _max_pool(len(x) * out_size[0], min_rows(x[0, 0].size), x, window.flat(), y, argmax)
    return y, argmax


def max_pool_gradient(gy: Array, argmax: Array, window: Window, in_size: Pair) -> Array:
    gx = empty(len(gy), *in_size, gy.shape[3])
    _max_pool_gradient(len(gx) * in_size[0], min_rows(gx[0, 0].size), gy, argmax, window.flat(), gx)
    return gx


def upsample(x: Array, size: Pair) -> Array:
    """Each pixel becomes a cell of `size`."""
    n_images, height, width, depth = x.shape
    y = empty(n_images, height * size[0], width * size[1], depth)
    _upsample(n_images * height, min_rows(y[0, 0].size), x, size, y)
    return y


def upsample_gradient(gy: Array, size: Pair) -> Array:
    n_images, height, width, depth = gy.shape
    gx = empty(n_images, height // size[0], width // size[1], depth)
    _upsample_gradient(n_images * gx.shape[1], min_rows(gy[0, 0].size), gy, size, gx)
    return gx


@Parallel
def _max_pool(
    start: int, stop: int, thread: int, x: Array, window: tuple[int, ...], y: Array, argmax: Array
) -> None:
    _, height, width, depth = x.shape
    _, out_height, out_width, _ = y.shape
    source, best, position = pointer(x), pointer(y), pointer(argmax)
    for line in range(start, stop):
        image, top = line // out_height, line % out_height * window[2] - window[4]
        for out_column in range(out_width):
            left, at = out_column * window[3] - window[5], (line * out_width + out_column) * depth
            for c in range(depth):
                best[at + c] = -np.inf
                position[at + c] = 0
            for row in range(max(top, 0), min(top + window[0], height)):
                for column in range(max(left, 0), min(left + window[1], width)):
                    pixel = ((image * height + row) * width + column) * depth
                    here = np.uint8((row - top) * window[1] + column - left)
                    for c in range(depth):
                        value, best_value, best_position = (
                            source[pixel + c],
                            best[at + c],
                            position[at + c],
                        )
                        # Written so that the compiler keeps whole stores, not slow masked ones.
                        best[at + c] = np.maximum(value, best_value)
                        position[at + c] = max(best_position, np.uint8(here * (value > best_value)))


@Parallel
def _max_pool_gradient(
    start: int, stop: int, thread: int, gy: Array, argmax: Array, window: tuple[int, ...], gx: Array
) -> None:
    _, height, width, depth = gx.shape
    _, out_height, out_width, _ = gy.shape
    source, position, target = pointer(gy), pointer(argmax), pointer(gx)
    for line in range(start, stop):
        image, row = line // height, line % height
        for index in range(line * width * depth, (line + 1) * width * depth):
            target[index] = 0
        for i in range(window[0]):
            out_row, between = divmod(row + window[4] - i, window[2])
            if between or not 0 <= out_row < out_height:
                continue
            for out_column in range(out_width):
                left = out_column * window[3] - window[5]
                at = ((image * out_height + out_row) * out_width + out_column) * depth
                for column in range(max(left, 0), min(left + window[1], width)):
                    pixel = (line * width + column) * depth
                    here = np.uint8(i * window[1] + column - left)
                    for c in range(depth):
                        target[pixel + c] += source[at + c] * np.float32(position[at + c] == here)


@Parallel
def _upsample(start: int, stop: int, thread: int, x: Array, size: Pair, y: Array) -> None:
    (_, _, width, depth), source, target = x.shape, pointer(x), pointer(y)
    at = start * size[0] * y.shape[2] * depth
    for line in range(start * size[0], stop * size[0]):
        for column in range(y.shape[2]):
            pixel = (line // size[0] * width + column // size[1]) * depth
            for c in range(depth):
                target[at + c] = source[pixel + c]
            at += depth


@Parallel
def _upsample_gradient(
    start: int, stop: int, thread: int, gy: Array, size: Pair, gx: Array
) -> None:
    (_, _, width, depth), source, target = gx.shape, pointer(gy), pointer(gx)
    for index in range(start * width * depth, stop * width * depth):
        target[index] = 0
    at = start * size[0] * gy.shape[2] * depth
    for line in range(start * size[0], stop * size[0]):
        for column in range(gy.shape[2]):
            pixel = (line // size[0] * width + column // size[1]) * depth
            for c in range(depth):
                target[pixel + c] += source[at + c]
            at += depth
