"""Writes the advice of `check` for boxes that do not suit a model's input size or its anchors."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np

from chainer_det.models.auto import (
    MIN_VISIBLE_SIDE,
    SMALL_BOX_SIDE,
    Settings,
    small_side,
    to_stride,
)
from chainer_det.structures.boxes import Array

# A misfit is the reason why no anchor overlaps a box well.
Misfit = Literal["small", "large", "shape"]

MAX_ADVISED_INPUT = 1024


@dataclass(frozen=True)
class BoxesAtInput:
    extents: Array  # (N, 2): the height and width of training boxes, in input pixels.
    image_side: float  # A square of this side is as large as the usual image or tile.
    misfit: Misfit | None  # This is the commonest reason, if many boxes have no good anchor.
    adjustable: Collection[str]  # The model's arguments, less those that `auto` has just fitted.


def advise(input_key: str, settings: Settings, boxes: BoxesAtInput) -> str | None:
    """Return advice, or None if the model suits the boxes.

    `input_key` is the model's setting for its input size. `settings` includes the defaults.
    """
    side, misfit = small_side(boxes.extents), boxes.misfit
    if misfit is None and side >= MIN_VISIBLE_SIDE:
        return None
    if misfit == "small" and side >= 1.5 * MIN_VISIBLE_SIDE and "anchor_size" in boxes.adjustable:
        return f"Most are smaller than the smallest anchor: set model.anchor_size={side:.0f}."
    if misfit == "shape" and "aspect_ratios" in boxes.adjustable:
        stretch = np.exp(np.abs(np.log(boxes.extents[:, 0] / boxes.extents[:, 1])))
        ratios = sorted({round(max(float(r), 1.2), 1) for r in np.quantile(stretch, (0.5, 0.9))})
        typed = ",".join(map(str, ratios))
        return f"Most fall between the anchors: set 'model.aspect_ratios=[{typed}]'."
    if misfit == "large":
        return _resize("Most are larger than the largest anchor", input_key, settings, 0.5, boxes)
    if side < SMALL_BOX_SIDE:
        cause = f"At this input size, a small box has only {side:.1f} pixels a side"
        return _resize(cause, input_key, settings, SMALL_BOX_SIDE / side, boxes)
    return None


def _resize(cause: str, key: str, settings: Settings, zoom: float, boxes: BoxesAtInput) -> str:
    tiles = f"tiles={to_stride(boxes.image_side / zoom)}"
    if key not in settings:
        return f"{cause}: set {tiles}." if zoom > 1 else f"{cause}: choose another model."
    sides = [to_stride(length * zoom) for length in np.ravel(settings[key])]
    if math.prod(sides) ** (1 / len(sides)) > MAX_ADVISED_INPUT:
        return f"{cause}: set {tiles}."
    typed = (
        f"model.{key}={sides[0]}" if len(sides) == 1 else f"'model.{key}=[{sides[0]},{sides[1]}]'"
    )
    return f"{cause}: set {typed}" + (f", or {tiles}." if zoom > 1.5 else ".")
