"""Which cells learn which box: those that already predict it best, as in TOOD and RTMDet."""

from typing import NamedTuple

import numpy as np

from chainer_det.structures.boxes import Array, paired_ious

N_CANDIDATES = 13
N_LEARNING = 10  # The cells that learn each box's sides and class, if it holds so many.
CENTRE_RADIUS = 3  # In strides. Farther from a box's centre, a cell's cost rises steeply.


class Assignment(NamedTuple):
    """One row for each cell that learns a box."""

    cell: Array
    box: Array
    quality: Array  # The score to learn: the IoU of its prediction if it is a positive, or else 0.
    weight: Array  # Of its box's loss. Small objects have few cells, so each counts for more.


def assign(
    centres: Array, strides: Array, predicted: Array, scores: Array, bbox: Array, label: Array
) -> Assignment:
    """A box's positives are its cheapest cells, as many as the sum of its best IoUs.

    A cell is cheap if it is near the centre, and its box and score are good. The next cheapest
    learn the box too, since they vote on it. A cell that two boxes want goes to the cheaper.
    """
    box, cell = _nearby(centres, strides, bbox)
    iou = paired_ious(predicted[cell], bbox[box]).clip(1e-7, 1)
    score = scores[cell, label[box]].clip(1e-7, 1 - 1e-7)
    offset = centres[cell] - (bbox[box, :2] + bbox[box, 2:]) / 2
    distance = np.hypot(*offset.T) / strides[cell]
    entropy = -iou * np.log(score) - (1 - iou) * np.log1p(-score)
    cost = entropy * (iou - score) ** 2 - 3 * np.log(iou) + 10 ** (distance - CENTRE_RADIUS)

    best = _ranks(box, -iou) < N_CANDIDATES
    quota = np.bincount(box[best], iou[best], len(bbox)).astype(int).clip(1)
    rank = _ranks(box, cost)
    is_positive = rank < quota[box]
    chosen = np.flatnonzero(is_positive | (rank < N_LEARNING))
    chosen = chosen[_ranks(cell[chosen], cost[chosen] + 1e4 * ~is_positive[chosen]) == 0]
    weight = (np.bincount(box[chosen])[box[chosen]] ** -0.5).astype(np.float32)
    return Assignment(cell[chosen], box[chosen], (iou * is_positive)[chosen], weight)


def _nearby(centres: Array, strides: Array, bbox: Array) -> tuple[Array, Array]:
    """Pairs of a box and a cell in its middle. A box between the cells gets the nearest."""
    middle, half = (bbox[:, :2] + bbox[:, 2:]) / 2, (bbox[:, 2:] - bbox[:, :2]) / 2
    half, reach = np.maximum(half, strides.min() / 2), (CENTRE_RADIUS + 2) * strides
    near = np.ones((len(bbox), len(centres)), bool)
    for axis in (0, 1):
        gap = np.abs(centres[:, axis] - middle[:, [axis]])
        near &= (gap <= half[:, [axis]]) & (gap <= reach)
    box, cell = near.nonzero()
    return box, cell


def _ranks(group: Array, value: Array) -> Array:
    """Each value's place within its group, from 0 for the lowest."""
    order = np.lexsort((value, group))
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - np.searchsorted(group[order], group[order])
    return ranks
