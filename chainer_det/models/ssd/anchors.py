"""Lays out SSD's anchors on grids of any shape. ChainerCV's coder makes square grids only."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from chainer.backends.cuda import to_cpu
from chainercv.links.model import ssd

from chainer_det.structures.boxes import Array, Size


class Level(NamedTuple):
    """The anchors of one feature map."""

    grid: Size
    step: Array  # (2,): the distance between cells, along y and x.
    shapes: Array  # (A, 2): the height and width of each anchor of a cell.

    def boxes(self) -> Array:
        """Return the anchors as centres and sizes, as ChainerCV's coder keeps them."""
        centres = (np.indices(self.grid).reshape(2, -1).T + 0.5) * self.step
        shapes = np.tile(self.shapes, (len(centres), 1))
        return np.hstack([centres.repeat(len(self.shapes), axis=0), shapes])


def levels_of(model: ssd.SSD) -> list[Level]:
    """Read the levels from the model's coder. A grid is one number if square, and else a pair."""
    levels, start, table = [], 0, to_cpu(model.coder._default_bbox)
    for grid, ratios in zip(model.extractor.grids, model.multibox.aspect_ratios):
        height, width = np.broadcast_to(grid, 2).tolist()
        first_cell = table[start : start + 2 + 2 * len(ratios)]
        levels.append(Level((height, width), 2 * first_cell[0, :2], first_cell[:, 2:]))
        start += height * width * len(first_cell)
    return levels


def place_anchors(model: ssd.SSD, levels: Sequence[Level]) -> None:
    model.coder._default_bbox = np.vstack([level.boxes() for level in levels])
    # Square grids stay single numbers, as programs written for ChainerCV expect them.
    model.extractor.grids = [h if h == w else (h, w) for (h, w), _, _ in levels]


def default_boxes(model: ssd.SSD) -> Array:
    """Return the anchors as corners."""
    centres, sizes = np.hsplit(to_cpu(model.coder._default_bbox), 2)
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def offset_scale(model: ssd.SSD) -> Array:
    """Return the unit in which the network predicts offsets."""
    return np.repeat(model.coder._variance, 2).astype(np.float32)
