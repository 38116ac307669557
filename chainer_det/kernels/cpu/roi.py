"""RoI max pooling and RoI align of NHWC feature maps, with Chainer's conventions.

Pooled arrays are (RoIs, channels, height, width) in memory too, because a linear layer follows.
RoIs overlap, so the gradients are split over threads by channel.
"""

import math
from collections.abc import Callable

import numpy as np

from chainer_det.kernels.cpu.arrays import dense, empty
from chainer_det.kernels.cpu.jit import inline, kernel, pointer
from chainer_det.kernels.cpu.pool import parallel_for
from chainer_det.structures.boxes import Array, Pair


def max_pool(x: Array, rois: Array, out_size: Pair, scale: float) -> tuple[Array, Array]:
    """`rois` are (image, x_min, y_min, x_max, y_max). Also returns each maximum's pixel, or -1."""
    images = _image_numbers(rois[:, 0], len(x))
    corners = np.rint(rois[:, 1:] * np.float32(scale)).astype(np.int64, order="C")
    y = empty(len(rois), x.shape[3], *out_size)
    argmax = np.empty(y.shape, np.int32)
    parallel_for(
        len(rois), lambda i, j: _max_pool(x, images[i:j], corners[i:j], y[i:j], argmax[i:j]), 8
    )
    return y, argmax


def max_pool_gradient(gy: Array, rois: Array, argmax: Array, shape: tuple[int, ...]) -> Array:
    images, gy = _image_numbers(rois[:, 0], shape[0]), dense(gy)
    return _gradient(shape, lambda i, j, gx: _max_pool_gradient(gy, images, argmax, i, j, gx))


def align(x: Array, rois: Array, images: Array, out_size: Pair, scale: float, ratio: Pair) -> Array:
    """`rois` are (y_min, x_min, y_max, x_max). `ratio` is the samples a bin; 0 adapts them."""
    images, boxes = _image_numbers(images, len(x)), rois.astype(np.float64, order="C") * scale
    y = empty(len(rois), x.shape[3], *out_size)

    def run(i: int, j: int) -> None:
        _align(x, boxes[i:j], images[i:j], ratio, 0, x.shape[3], False, y[i:j], empty(y[0].size))

    parallel_for(len(rois), run, 8)
    return y


def align_gradient(
    gy: Array, rois: Array, images: Array, shape: tuple[int, ...], scale: float, ratio: Pair
) -> Array:
    images, boxes = _image_numbers(images, shape[0]), rois.astype(np.float64, order="C") * scale
    gy, size = dense(gy), math.prod(gy.shape[1:])
    return _gradient(
        shape, lambda i, j, gx: _align(gx, boxes, images, ratio, i, j, True, gy, empty(size))
    )


def _gradient(shape: tuple[int, ...], add_channels: Callable[[int, int, Array], None]) -> Array:
    gx = empty(*shape)
    gx.fill(0)
    parallel_for(shape[3], lambda i, j: add_channels(i, j, gx), 32)
    return gx


def _image_numbers(numbers: Array, n_images: int) -> Array:
    numbers = numbers.astype(np.int64)
    if ((numbers < 0) | (numbers >= n_images)).any():
        raise IndexError(f"an RoI names an image outside the batch of {n_images}")
    return numbers


@inline
def _bin(index: int, n_bins: int, first: int, last: int, limit: int) -> tuple[int, int]:
    """The start and stop of one of `n_bins` bins over the pixels `first` to `last`."""
    length = max(last - first + 1, 1) / n_bins
    start, stop = math.floor(index * length) + first, math.ceil((index + 1) * length) + first
    return min(max(start, 0), limit), min(max(stop, 0), limit)


@kernel
def _max_pool(x: Array, images: Array, corners: Array, y: Array, argmax: Array) -> None:
    _, height, width, depth = x.shape
    source = pointer(x)
    best, where = np.empty(depth, np.float32), np.empty(depth, np.int32)
    for roi in range(len(y)):
        for i in range(y.shape[2]):
            top, bottom = _bin(i, y.shape[2], corners[roi, 1], corners[roi, 3], height)
            for j in range(y.shape[3]):
                left, right = _bin(j, y.shape[3], corners[roi, 0], corners[roi, 2], width)
                best[:] = -np.inf if top < bottom and left < right else 0
                where[:] = -1
                for row in range(top, bottom):
                    for pixel in range(row * width + left, row * width + right):
                        at = (images[roi] * height * width + pixel) * depth
                        for c in range(depth):
                            value, best_value = source[at + c], best[c]
                            best[c] = np.maximum(value, best_value)
                            where[c] = max(
                                where[c], np.int32((pixel + 1) * (value > best_value) - 1)
                            )
                for c in range(depth):
                    y[roi, c, i, j], argmax[roi, c, i, j] = best[c], where[c]


@kernel
def _max_pool_gradient(
    gy: Array, images: Array, argmax: Array, first: int, end: int, gx: Array
) -> None:
    _, height, width, depth = gx.shape
    source, where, target = pointer(gy), pointer(argmax), pointer(gx)
    n_bins = gy.shape[2] * gy.shape[3]
    for roi in range(len(gy)):
        for c in range(first, end):
            for at in range((roi * depth + c) * n_bins, (roi * depth + c + 1) * n_bins):
                if where[at] >= 0:
                    target[(images[roi] * height * width + where[at]) * depth + c] += source[at]


@inline
def _neighbours(position: float, limit: int) -> tuple[int, int, float, float]:
    """The pixels on both sides of a sample and their weights, which are 0 outside the map."""
    if not -1 <= position <= limit:
        return 0, 0, 0.0, 0.0
    position = min(max(position, 0.0), limit - 1.0)
    low = int(position)
    return low, min(low + 1, limit - 1), 1 - (position - low), position - low


@kernel
def _align(
    maps: Array,
    boxes: Array,
    images: Array,
    ratio: Pair,
    first: int,
    end: int,
    backward: bool,
    pooled: Array,
    scratch: Array,
) -> None:
    """Sample channels `first` to `end` of `maps` into `pooled`.

    With `backward`, add `pooled` onto `maps` with the same weights instead.
    """
    _, height, width, depth = maps.shape
    out_height, out_width = pooled.shape[2:]
    n_bins = out_height * out_width
    pixels, result, bins = pointer(maps), pointer(pooled), pointer(scratch)
    for roi in range(len(boxes)):
        for cell in range(n_bins):
            for c in range(first, end):
                bins[cell * depth + c] = (
                    result[(roi * depth + c) * n_bins + cell] if backward else 0
                )
        bin_height = max(1.0, boxes[roi, 2] - boxes[roi, 0]) / out_height
        bin_width = max(1.0, boxes[roi, 3] - boxes[roi, 1]) / out_width
        n_y = ratio[0] if ratio[0] else math.ceil(bin_height)
        n_x = ratio[1] if ratio[1] else math.ceil(bin_width)
        for i in range(out_height * n_y):
            ys = _neighbours(boxes[roi, 0] + (i + 0.5) * bin_height / n_y, height)
            for j in range(out_width * n_x):
                xs = _neighbours(boxes[roi, 1] + (j + 0.5) * bin_width / n_x, width)
                cell = (i // n_y * out_width + j // n_x) * depth
                for row, row_weight in ((ys[0], ys[2]), (ys[1], ys[3])):
                    for column, column_weight in ((xs[0], xs[2]), (xs[1], xs[3])):
                        weight = np.float32(row_weight * column_weight / (n_y * n_x))
                        at = ((images[roi] * height + row) * width + column) * depth
                        if backward:
                            for c in range(first, end):
                                pixels[at + c] += weight * bins[cell + c]
                        else:
                            for c in range(first, end):
                                bins[cell + c] += weight * pixels[at + c]
        if not backward:
            for c in range(first, end):
                for cell in range(n_bins):
                    result[(roi * depth + c) * n_bins + cell] = bins[cell * depth + c]
