"""Darknet's input: the image keeps its shape, and lies in the middle of a grey frame."""

import cv2
import numpy as np

from chainer_det.data.augment.darknet import GREY
from chainer_det.models.inputs import fit_inside, round_up
from chainer_det.structures.boxes import Array, Size

COARSEST_STRIDE = 32


def frame_with_side(frame: Size, side: int) -> Size:
    """The frame of about the same shape whose longer side is `side`."""
    return round_up(fit_inside(frame, (side, side)), COARSEST_STRIDE)


def letterbox(image: Array, frame: Size) -> tuple[Array, Array]:
    """The frame around an HWC image that fits into it, and what that adds to the image's boxes."""
    margin = np.subtract(frame, image.shape[:2])
    (top, left), (bottom, right) = (margin // 2).tolist(), (margin - margin // 2).tolist()
    framed = cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=GREY)
    return framed, np.array([top, left, top, left], np.float32)
