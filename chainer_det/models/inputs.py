"""Turns images into a network's input."""

from collections.abc import Sequence

import chainer
import cv2
import numpy as np

from chainer_det.structures.boxes import Array, Size

_LARGE_IMAGE = 1 << 23  # From this many values on, one channel at a time is held in float32.

# timm's and torchvision's ImageNet weights were trained with this normalisation.
IMAGENET_MEAN = np.array([123.675, 116.28, 103.53], np.float32)[:, None, None]
IMAGENET_STD = np.array([58.395, 57.12, 57.375], np.float32)[:, None, None]


def resized(image: Array, size: Size) -> Array:
    """Resize an HWC image of any real type to `size`, as float32."""
    if image.size < _LARGE_IMAGE:
        return cv2.resize(np.ascontiguousarray(image, np.float32), size[::-1])
    planes = (np.ascontiguousarray(image[..., channel], np.float32) for channel in range(3))
    return np.dstack([cv2.resize(next(planes), size[::-1]) for _ in range(3)])


def fit_short_side(size: Size, min_size: int, max_size: int) -> tuple[Size, float]:
    """Scale `size` until its short side is `min_size` or its long side is `max_size`.

    Return the new size and the scale.
    """
    scale = min(min_size / min(size), max_size / max(size))
    return (max(int(size[0] * scale), 1), max(int(size[1] * scale), 1)), scale


def fit_inside(size: Size, frame: Size) -> Size:
    """Return the largest size of the same shape that fits into `frame`."""
    scale = min(frame[0] / size[0], frame[1] / size[1])
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def round_up(size: Size, stride: int) -> Size:
    return -(-size[0] // stride) * stride, -(-size[1] // stride) * stride


def stack_images(
    images: Sequence[Array], mean: Array, device: chainer.backend.Device, size: Size | None = None
) -> Array:
    """Stack HWC images into an NCHW batch on `device`, less `mean` and zero-padded to `size`."""
    height, width = size or images[0].shape[:2]
    xp = device.xp
    with chainer.using_device(device):
        # Whole rows are subtracted at a time, since a last axis of length 3 makes NumPy slow.
        mean_row = device.send(
            np.tile(np.broadcast_to(np.ravel(mean), 3), width).astype(np.float32)
        )
        batch = xp.zeros((len(images), height, width * 3), np.float32)
        for padded, image in zip(batch, images):
            rows = device.send(image.reshape(len(image), -1))
            xp.subtract(rows, mean_row[: rows.shape[1]], out=padded[: len(rows), : rows.shape[1]])
        return batch.reshape(len(images), height, width, 3).transpose(0, 3, 1, 2)


def run_on_zeros(link: chainer.Link, *shape: int) -> Sequence[chainer.Variable]:
    """Run `link` in test mode on an input of zeros. This also shapes its lazy parameters."""
    with chainer.using_config("train", False), chainer.no_backprop_mode():
        return link(chainer.Variable(link.xp.zeros(shape, np.float32)))
