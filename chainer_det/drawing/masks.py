"""Draws a class mask, or the masks of objects, over their image."""

import cv2
import numpy as np

from chainer_det.drawing.boxes import class_colour
from chainer_det.structures.boxes import Array, box_areas
from chainer_det.structures.instances import Instances
from chainer_det.structures.outlines import Outlines

_VOID_COLOUR = (0, 0, 0)


def palette(n_values: int) -> Array:
    """Returns the RGB colour of each value of a mask: black for 0, and else that of its boxes."""
    return np.array([(0, 0, 0), *map(class_colour, range(n_values - 1))], np.uint8)


def tinted(pixels: Array, outlines: Outlines, objects: Instances) -> Array:
    """Tints each object by its class. Small objects lie on top of large ones."""
    result = pixels.copy()
    for row in np.argsort(-box_areas(objects.bbox), kind="stable").tolist():
        patch = outlines.patch(row, (pixels.shape[0], pixels.shape[1]))
        top, left, bottom, right = patch.box
        share = np.array(class_colour(int(objects.label[row])), np.uint8) // 4
        below = pixels[top:bottom, left:right]
        blend = below // 4 * 3 + share
        np.copyto(result[top:bottom, left:right], blend, where=patch.pixels[..., None])
    return result


def overlay(pixels: Array, mask: Array | None) -> Array:
    """Tints HWC uint8 `pixels` by class. The background stays as it is, and void is darkened."""
    if mask is None:
        return pixels
    colours = np.vstack([palette(int(mask.max()) + 1), _VOID_COLOUR]).astype(np.uint8)
    blend = cv2.addWeighted(pixels, 0.5, colours[mask], 0.5, 0)
    return np.where((mask == 0)[..., None], pixels, blend)
