"""Draws a class mask over its image."""

import cv2
import numpy as np

from chainer_det.drawing.boxes import class_colour
from chainer_det.structures.boxes import Array

_VOID_COLOUR = (0, 0, 0)


def palette(n_values: int) -> Array:
    """Returns the RGB colour of each value of a mask: black for 0, and else that of its boxes."""
    return np.array([(0, 0, 0), *map(class_colour, range(n_values - 1))], np.uint8)


def overlay(pixels: Array, mask: Array | None) -> Array:
    """Tints HWC uint8 `pixels` by class. The background stays as it is, and void is darkened."""
    if mask is None:
        return pixels
    colours = np.vstack([palette(int(mask.max()) + 1), _VOID_COLOUR]).astype(np.uint8)
    blend = cv2.addWeighted(pixels, 0.5, colours[mask], 0.5, 0)
    return np.where((mask == 0)[..., None], pixels, blend)
