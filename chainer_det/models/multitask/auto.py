"""Multi-task SSD's settings for a dataset."""

import math

from chainer_det.models.auto import Settings, TrainingBoxes
from chainer_det.models.ssd import auto as ssd

_USUAL_SIDE = 384


def fit_auto(settings: Settings, boxes: TrainingBoxes, earlier: Settings) -> None:
    """As for SSD: the boxes decide, and the mask head suits any input size."""
    ssd.fit_auto(settings, boxes, earlier)


def n_epochs(settings: Settings, n_images: int) -> int:
    """A run sees about as many pixels at any input size."""
    cost = max(ssd.largest_input_side(settings) / _USUAL_SIDE, 1) ** 2
    return max(round(160 / cost / math.sqrt(n_images)), 4)
