"""From images to a network's input."""

from collections.abc import Sequence

import chainer
import cv2
import numpy as np

from chainer_det.structures.boxes import Array, Size

_LARGE_IMAGE = 1 << 23  # From this many values on, one channel at a time is held in float32.

# Of the images that timm's and torchvision's ImageNet weights were trained on.
IMAGENET_MEAN = np.array([123.675, 116.28, 103.53], np.float32)[:, None, None]
IMAGENET_STD = np.array([58.395, 57.12, 57.375], np.float32)[:, None, None]


def resized(image: Array, size: Size) -> Array:
    """An HWC image of any real type as float32, at `size`."""
    if image.size < _LARGE_IMAGE:
        return cv2.resize(np.ascontiguousarray(image, np.float32), size[::-1])
    planes = (np.ascontiguousarray(image[..., channel], np.float32) for channel in range(3))
    return np.dstack([cv2.resize(next(planes), size[::-1]) for _ in range(3)])


def fit_short_side(size: Size, min_size: int, max_size: int) -> tuple[Size, float]:
    """The size whose sides reach `min_size` or `max_size`, and the scale that leads there."""
    scale = min(min_size / min(size), max_size / max(size))
    return (max(int(size[0] * scale), 1), max(int(size[1] * scale), 1)), scale


def fit_inside(size: Size, frame: Size) -> Size:
    """The largest size of the same shape that fits into `frame`."""
    scale = min(frame[0] / size[0], frame[1] / size[1])
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def round_up(size: Size, stride: int) -> Size:
    return -(-size[0] // stride) * stride, -(-size[1] // stride) * stride


def stack_images(
    images: Sequence[Array], mean: Array, device: chainer.backend.Device, size: Size | None = None
) -> Array:
    """HWC images as one mean-subtracted NCHW batch on `device`, padded with zeros to `size`."""
    height, width = size or images[0].shape[:2]
    xp = device.xp
    with chainer.using_device(device):
        # Whole rows at a time: a last axis of length 3 makes NumPy slow.
        mean_row = device.send(
            np.tile(np.broadcast_to(np.ravel(mean), 3), width).astype(np.float32)
        )
        batch = xp.zeros((len(images), height, width * 3), np.float32)
        for padded, image in zip(batch, images):
            rows = device.send(image.reshape(len(image), -1))
            xp.subtract(rows, mean_row[: rows.shape[1]], out=padded[: len(rows), : rows.shape[1]])
        return batch.reshape(len(images), height, width, 3).transpose(0, 3, 1, 2)


def run_on_zeros(link: chainer.Link, *shape: int) -> Sequence[chainer.Variable]:
    """Its outputs in test mode. This also gives lazily shaped parameters their shapes."""
    with chainer.using_config("train", False), chainer.no_backprop_mode():
        return link(chainer.Variable(link.xp.zeros(shape, np.float32)))
