"""The anchor-free detector's settings for a dataset."""

import math

import numpy as np

from chainer_det.models.auto import (
    AUTO,
    Settings,
    TrainingBoxes,
    choose,
    fit_stride,
    to_stride,
)

INPUT_SIDES = (384, 704)
# Of a small box, in input pixels. Below the anchors' 20, since a window then holds more objects.
SMALL_BOX_SIDE = 12
MIN_WINDOW = 256
# A run sees `factor * sqrt(images)` windows of the smallest size, or as many pixels in larger ones.
_LENGTH_FACTOR, _MIN_EPOCHS = 1100, 12
_REFINED_LENGTH_FACTOR = 640  # Such a model needs fewer.


def fit_auto(settings: Settings, boxes: TrainingBoxes, earlier: Settings) -> None:
    # First weights decide which layers there are.
    choose(settings, "refine", earlier.get("refine", False) if earlier else True)
    choose(settings, "one_class_per_box", list(map(list, boxes.sharing_classes)) or True)
    native = np.sqrt(boxes.image_sizes.prod(axis=1, keepdims=True))
    max_zoom = settings.get("max_zoom", 2)

    def extents_at(insize: float) -> np.ndarray:
        return boxes.extents * np.minimum(insize / native, max_zoom)

    largest = to_stride(min(INPUT_SIDES[1], max_zoom * native.max()))
    enough = (
        side
        for side in range(INPUT_SIDES[0], largest, 32)
        if boxes.small_side(extents_at(side)) >= SMALL_BOX_SIDE
    )
    choose(settings, "insize", next(enough, largest))
    insize = settings.get("insize", 512)
    extents = extents_at(insize)
    fit_stride(settings, boxes.small_side(extents), 8, earlier)
    # Nearly every object fits into a window, with some of its surroundings.
    large = np.quantile(extents.max(axis=1), 0.95)
    choose(settings, "window", to_stride(min(max(1.25 * large, MIN_WINDOW), insize)))


def n_epochs(settings: Settings, n_images: int) -> int:
    window = max(settings.get("window") or settings.get("insize", 512), MIN_WINDOW)
    factor = _REFINED_LENGTH_FACTOR if settings.get("refine") else _LENGTH_FACTOR
    return max(round(factor * (MIN_WINDOW / window) ** 2 / math.sqrt(n_images)), _MIN_EPOCHS)


def largest_input_side(settings: Settings) -> float:
    insize = settings.get("insize", 512)
    return INPUT_SIDES[1] if insize == AUTO else insize
