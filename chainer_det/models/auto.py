"""Helps the families to fit a model's `auto` settings to the training data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from chainer_det.structures.boxes import Array

AUTO = "auto"
Auto = Literal["auto"]
SMALL_BOX_SIDE = 20  # In input pixels. The input grows until 95% of the boxes reach it.
INPUT_SIDES = (384, 512)
MIN_VISIBLE_SIDE = 8  # In input pixels. Tiles are used if a small box would have less.
MIN_EXAMPLES = 3, 10  # A class needs a box for every second image, within these bounds, to count.

Settings = dict[str, Any]  # The `model` of a config.


@dataclass(frozen=True)
class TrainingBoxes:
    """Holds one row for each box of the training images."""

    image_sizes: Array  # (N, 2): the height and width of the box's image.
    extents: Array  # (N, 2): the height and width of the box.
    n_neighbours: Array  # (N,): how many boxes its image has.
    label: Array  # (N,)
    n_images: int = 0
    sharing_classes: Sequence[tuple[str, str]] = ()  # The pairs that are labelled on the same box.

    def in_tiles(self, side: int) -> "TrainingBoxes":
        """Return the boxes as if the images were tiled. A crowded tile has 4 times its share."""
        sizes = np.minimum(self.image_sizes, side)
        share = sizes.prod(axis=1) / self.image_sizes.prod(axis=1)
        counts = np.ceil(self.n_neighbours * np.minimum(4 * share, 1))
        extents = np.minimum(self.extents, side)
        return replace(self, image_sizes=sizes, extents=extents, n_neighbours=counts)

    def small_side(self, extents: Array) -> float:
        """Return the side of a small box, given all boxes' `extents` at some scale.

        A class that is too rare to affect the percentile counts by its own lower quartile.
        """
        sides, (labels, counts) = np.sqrt(extents.prod(axis=1)), np.unique_counts(self.label)
        enough = np.clip(self.n_images / 2, *MIN_EXAMPLES)
        by_class = (np.quantile(sides[self.label == n], 0.25) for n in labels[counts >= enough])
        return float(min([small_side(extents), *by_class]))


def choose(settings: Settings, key: str, value: object) -> None:
    """Set `key` only if the config leaves it at `auto`."""
    if settings.get(key) == AUTO:
        settings[key] = value


def small_side(extents: Array) -> float:
    """Return the side of a small box: the square root of the area at the 5th percentile."""
    return float(np.quantile(np.sqrt(extents.prod(axis=1)), 0.05))


def input_side(small_share: float, native_side: float) -> int:
    """Return the side of a square input. Enlarging more than twice would show nothing new."""
    return to_stride(min(np.clip(SMALL_BOX_SIDE / small_share, *INPUT_SIDES), 2 * native_side))


def to_stride(length: float) -> int:
    return max(32 * round(float(length) / 32), 64)


def fit_stride(settings: Settings, side: float, default: int, earlier: Settings) -> None:
    """Choose `min_stride` for small boxes of this side. It decides which layers a model has."""
    fitted = 4 if side < 10 else 8
    choose(settings, "min_stride", earlier.get("min_stride", default) if earlier else fitted)


def fit_anchors(settings: Settings, side: float, default_stride: int, earlier: Settings) -> None:
    """Choose `min_stride` and `anchor_size` for small boxes of this side in input pixels."""
    fit_stride(settings, side, default_stride, earlier)
    stride = settings.get("min_stride", default_stride)
    choose(settings, "anchor_size", round(float(np.clip(side, 1.5 * stride, 4 * stride))))


def detection_limit(boxes: TrainingBoxes) -> int:
    """Return twice the boxes of the most crowded image, since unsure detections take places too."""
    return max(100 * math.ceil(2 * boxes.n_neighbours.max() / 100), 300)


def fit_tiles(boxes: TrainingBoxes, side: float) -> dict[str, int] | None:
    """Return the config's `tiles` for a square input of `side`, or None if tiles would not help."""
    native = np.sqrt(boxes.image_sizes.prod(axis=1, keepdims=True))
    size = to_stride(side * max(boxes.small_side(boxes.extents) / SMALL_BOX_SIDE, 1))
    if (
        boxes.small_side(boxes.extents * side / native) >= MIN_VISIBLE_SIDE
        or native.max() < 1.5 * size
    ):
        return None
    large = np.quantile(boxes.extents.max(axis=1), 0.95)
    return {"size": size, "overlap": round(float(np.clip(1.5 * large, size / 8, size / 3)))}
