"""Matching with a threshold for each box: ATSS (Zhang et al., 2020)."""

from collections.abc import Sequence

import numpy as np

from chainer_det.kernels.cpu.boxes import match_one_to_one_first
from chainer_det.structures.boxes import Array, paired_ious

_N_CELLS = 9


def match_adaptively(anchors: Array, levels: Sequence[tuple[int, int]], bbox: Array) -> Array:
    """Each anchor's box, or -1. `levels` gives each map's number of cells and anchors a cell.

    A box's candidates are the anchors of the nearest cells on every map. Those centred in the box
    match if their IoU is a standard deviation above the mean. Every box also gets its best anchor.
    """
    matches = np.full(len(anchors), -1)
    if not len(bbox):
        return matches
    centres, targets = (anchors[:, :2] + anchors[:, 2:]) / 2, (bbox[:, :2] + bbox[:, 2:]) / 2
    parts, start = [], 0
    for n_cells, per_cell in levels:
        firsts = start + per_cell * np.arange(n_cells)
        distances = sum((targets[:, [axis]] - centres[firsts, axis]) ** 2 for axis in (0, 1))
        nearest = np.argpartition(distances, min(_N_CELLS, n_cells) - 1, axis=1)[:, :_N_CELLS]
        parts.append((firsts[nearest, None] + np.arange(per_cell)).reshape(len(bbox), -1))
        start += n_cells * per_cell
    candidates, boxes = np.hstack(parts), bbox[:, None]
    ious, points = paired_ious(anchors[candidates], boxes), centres[candidates]
    inside = ((points > boxes[..., :2]) & (points < boxes[..., 2:])).all(axis=2)
    box, place = np.nonzero(inside & (ious >= (ious.mean(axis=1) + ious.std(axis=1))[:, None]))
    # Of several boxes that want an anchor, the one that overlaps it most is written last.
    order = np.argsort(ious[box, place], kind="stable")
    matches[candidates[box, place][order]] = box[order]
    own = match_one_to_one_first(anchors, bbox, np.inf)
    return np.where(own >= 0, own, matches)
