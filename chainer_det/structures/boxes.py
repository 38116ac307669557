"""Measures boxes, and names array types. A box is `(y_min, x_min, y_max, x_max)` in pixels."""

import math

import numpy as np

Array = np.ndarray
Pair = tuple[int, int]  # Along y, then along x.
Size = Pair  # Height and width.

# A predicted box is at most this much larger than its anchor, which keeps `exp` finite.
MAX_LOG_SCALE = math.log(1000 / 16)


def box_areas(bbox: Array) -> Array:
    return (bbox[..., 2] - bbox[..., 0]) * (bbox[..., 3] - bbox[..., 1])


def intersections(first: Array, second: Array) -> Array:
    """Returns the area that boxes at the same position share. Leading axes broadcast."""
    ends = np.minimum(first[..., 2:], second[..., 2:])
    return (ends - np.maximum(first[..., :2], second[..., :2])).clip(0).prod(axis=-1)


def paired_ious(first: Array, second: Array) -> Array:
    """Returns the IoU of boxes at the same position. Leading axes broadcast."""
    common = intersections(first, second)
    return common / (box_areas(first) + box_areas(second) - common)


def clip_boxes(bbox: Array, size: Size | Array) -> tuple[Array, Array]:
    """Cuts boxes to the image (one size, or one for each), and says which still have an area."""
    clipped = np.clip(bbox, 0, np.tile(size, 2).astype(bbox.dtype))
    return clipped, (clipped[:, 2] > clipped[:, 0]) & (clipped[:, 3] > clipped[:, 1])


def to_xywh(bbox: Array) -> Array:
    """Returns COCO's form: left, top, width and height, in float64."""
    top, left, bottom, right = bbox.astype(np.float64).T
    return np.column_stack([left, top, right - left, bottom - top])
