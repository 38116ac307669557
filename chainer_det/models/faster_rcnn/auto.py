"""Fits Faster R-CNN's `auto` settings to a dataset."""

import math

import numpy as np

from chainer_det.models.auto import (
    AUTO,
    INPUT_SIDES,
    Settings,
    TrainingBoxes,
    choose,
    fit_anchors,
    input_side,
    to_stride,
)


def fit_auto(settings: Settings, boxes: TrainingBoxes, earlier: Settings) -> None:
    sizes, extents = boxes.image_sizes, boxes.extents
    short, long = sizes.min(axis=1, keepdims=True), sizes.max(axis=1, keepdims=True)
    # The input gets as many pixels as a square of this side.
    squareness = float(np.median(np.sqrt(short / long)))
    side = input_side(
        boxes.small_side(extents / np.sqrt(short * long)), np.median(short) / squareness
    )
    choose(settings, "min_size", to_stride(side * squareness))
    min_size = settings.get("min_size", 800)
    choose(settings, "max_size", to_stride(min_size * max(1.67, np.median(long / short))))
    scales = np.minimum(min_size / short, settings.get("max_size", 1333) / long)
    fit_anchors(settings, boxes.small_side(extents * scales), 4, earlier)


def n_epochs(settings: Settings, n_images: int) -> int:
    return max(round(220 / math.sqrt(n_images)), 8)


def largest_input_side(settings: Settings) -> float:
    min_size = settings.get("min_size", 600 if settings["type"] == "FasterRCNNVGG16" else 800)
    return INPUT_SIDES[1] if min_size == AUTO else min_size
