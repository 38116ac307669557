"""A slot is one anchor in one cell. Its outputs are y, x, height, width, objectness and classes."""

import functools
from typing import NamedTuple

import numpy as np

from chainer_det.models.decoding import sigmoid
from chainer_det.structures.boxes import MAX_LOG_SCALE, Array, Size

OBJECTNESS = 4  # The box comes before this column, and the classes after it.
FIRST_CLASS = 5


class Level(NamedTuple):
    """One output map."""

    stride: int
    anchors: tuple[tuple[float, float], ...]  # Height and width, in input pixels.


class Matches(NamedTuple):
    """The slots of an image that have to find a box."""

    slot: Array  # (M,): no slot appears twice.
    box: Array  # (M,): which box each has to find.
    # Each claim pairs a position in `slot` with a box. Boxes that lost their slot are included.
    claims: tuple[Array, Array]


class Slots:
    """Lists all slots for an input of the size `frame`, in the order of the network's outputs."""

    def __init__(self, frame: Size, levels: tuple[Level, ...]) -> None:
        self.frame, self._levels = frame, levels
        tables = []
        for stride, anchors in levels:
            cells = np.indices((frame[0] // stride, frame[1] // stride, len(anchors)))
            row, column, anchor = cells.reshape(3, -1)
            strides = np.full(len(row), stride)
            tables.append(np.column_stack([row, column, strides, np.array(anchors)[anchor]]))
        self.cell, self.stride, self.anchor = np.hsplit(np.vstack(tables).astype("f"), [2, 3])
        self._level_starts = np.cumsum([0, *map(len, tables)])

    def decode(self, outputs: Array) -> Array:
        """Return each slot's box. Leading axes broadcast."""
        centre = (self.cell + sigmoid(outputs[..., :2])) * self.stride
        half = self.anchor * np.exp(np.minimum(outputs[..., 2:4], MAX_LOG_SCALE)) / 2
        return np.concatenate([centre - half, centre + half], axis=-1)

    def encode(self, slot: Array, bbox: Array) -> Array:
        """Return the centre's offset within the cell, and the logarithm of the size in anchors."""
        offset = (bbox[:, :2] + bbox[:, 2:]) / 2 / self.stride[slot] - self.cell[slot]
        return np.hstack([offset, np.log((bbox[:, 2:] - bbox[:, :2]) / self.anchor[slot])])

    def match(self, bbox: Array, match_thresh: float | None = None) -> Matches:
        """A box takes the anchor of the nearest shape, in the cell of its centre.

        Of two boxes in one slot, the later wins. With `match_thresh`, a box also takes the free
        slots whose anchor has more than that IoU with it when their centres coincide.
        """
        candidates = self._at_centres(bbox)
        extent, anchor = (bbox[:, 2:] - bbox[:, :2])[:, None], self.anchor[candidates]
        common = np.minimum(extent, anchor).prod(axis=2)
        iou = common / (extent.prod(axis=2) + anchor.prod(axis=2) - common)
        box, choice = np.arange(len(bbox)), iou.argmax(axis=1)
        if match_thresh is not None:
            free = ~np.isin(candidates, candidates[box, choice])
            box, choice = np.hstack([((iou > match_thresh) & free).nonzero(), (box, choice)])
        box, choice = box[::-1], choice[::-1]  # `unique` keeps the first.
        slot, winner, position = np.unique(
            candidates[box, choice], return_index=True, return_inverse=True
        )
        return Matches(slot, box[winner], (position, box))

    def _at_centres(self, bbox: Array) -> Array:
        """Return, for each box and anchor, the slot in the cell that holds the box's centre."""
        centre, slots = (bbox[:, :2] + bbox[:, 2:]) / 2, []
        for start, (stride, anchors) in zip(self._level_starts, self._levels):
            grid = np.floor_divide(self.frame, stride)
            row, column = (centre // stride).astype(int).clip(0, grid - 1).T
            first = start + (row * grid[1] + column) * len(anchors)
            slots.append(first[:, None] + np.arange(len(anchors)))
        return np.hstack(slots)


slots_for = functools.lru_cache(maxsize=16)(Slots)
