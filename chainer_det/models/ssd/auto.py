"""Fits SSD's `auto` settings to a dataset."""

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
    native = np.sqrt(sizes.prod(axis=1, keepdims=True))
    keep_aspect = settings.get("keep_aspect")
    side = input_side(
        boxes.small_side(extents / (native if keep_aspect else sizes)), np.median(native)
    )
    if keep_aspect:  # As many pixels as the square, in the images' usual shape.
        choose(settings, "insize", [to_stride(side * k) for k in np.median(sizes / native, axis=0)])
    choose(settings, "insize", side)
    frame = np.broadcast_to(settings.get("insize", 300), 2)
    if keep_aspect:
        extents = extents * (frame / sizes).min(axis=1, keepdims=True)
    else:
        extents = extents / sizes * frame
    fit_anchors(settings, boxes.small_side(extents), 8, earlier)
    stretch = np.quantile(np.abs(np.log(extents[:, 0] / extents[:, 1])), 0.8)
    largest = float(np.clip(np.exp(stretch), 1.5, 4))
    n_ratios = len(earlier.get("aspect_ratios", [2]))  # Each has its own rows in the head.
    ratios = [round(largest ** ((i + 1) / n_ratios), 1) for i in range(n_ratios)]
    choose(settings, "aspect_ratios", ratios)


def n_epochs(settings: Settings, n_images: int) -> int:
    return max(round(380 / math.sqrt(n_images)), 12)


def largest_input_side(settings: Settings) -> float:
    insize = settings.get("insize", 512 if settings["type"].endswith("SSD512") else 300)
    return INPUT_SIDES[1] if insize == AUTO else math.sqrt(np.broadcast_to(insize, 2).prod())
