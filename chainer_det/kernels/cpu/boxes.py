"""Overlaps between boxes: suppression and matching. Rounding and ties are as in ChainerCV."""

import numpy as np

from chainer_det.kernels.cpu.arrays import dense
from chainer_det.kernels.cpu.jit import inline, kernel
from chainer_det.structures.boxes import Array


def suppress(bbox: Array, thresh: float, limit: int | None = None) -> Array:
    """Non-maximum suppression of boxes sorted best first. Returns the indices kept."""
    limit = len(bbox) if limit is None else max(int(limit), 1)
    return _suppress(dense(bbox), bbox.dtype.type(thresh), limit)


def close_pairs(bbox: Array, label: Array, thresh: float) -> Array:
    """Returns the (N, 2) rows of boxes with different labels and that IoU, in their order."""
    bbox, label = np.array(bbox, np.float32, order="C"), label.astype(np.int64)
    return np.array(_close_pairs(_columns(bbox), bbox, label, thresh), np.int64).reshape(-1, 2)


def best_overlaps(anchors: Array, bbox: Array) -> tuple[Array, Array, Array]:
    """For each anchor: its best box, their IoU, and whether it is the best anchor of any box.

    A box that touches no anchor has no best anchor.
    """
    return _best_overlaps(_columns(anchors), dense(bbox))


def match_one_to_one_first(anchors: Array, bbox: Array, thresh: float) -> Array:
    """SSD's matching: each anchor's box, or -1.

    Boxes first take an anchor each, best pair first; the other anchors need an IoU of `thresh`.
    """
    return _match_one_to_one_first(_columns(anchors), dense(bbox), float(thresh))


def _columns(bbox: Array) -> Array:
    """One column for each box: its four coordinates, then its area."""
    return dense(np.vstack([bbox.T, (bbox[:, 2] - bbox[:, 0]) * (bbox[:, 3] - bbox[:, 1])]))


@inline
def _ious(columns: Array, start: int, stop: int, box: Array, out: Array) -> None:
    """The IoU of `box` with each of the columns from `start` to `stop`."""
    top, left, bottom, right = box[0], box[1], box[2], box[3]
    area, zero = (bottom - top) * (right - left), np.float32(0)
    tops, lefts, areas = columns[0, start:stop], columns[1, start:stop], columns[4, start:stop]
    bottoms, rights = columns[2, start:stop], columns[3, start:stop]
    for i in range(stop - start):
        height = max(min(bottoms[i], bottom) - max(tops[i], top), zero)
        width = max(min(rights[i], right) - max(lefts[i], left), zero)
        out[i] = height * width / (areas[i] + area - height * width)


@kernel
def _suppress(bbox: Array, thresh: np.floating, limit: int) -> Array:
    block = 128  # Most boxes are suppressed early, so look at a few kept ones at a time.
    columns, ious = np.empty((5, len(bbox)), bbox.dtype), np.empty(block, bbox.dtype)
    kept, n_kept = np.empty(len(bbox), np.int32), 0
    for index in range(len(bbox)):
        box, n_overlaps = bbox[index], 0
        for start in range(0, n_kept, block):
            length = min(block, n_kept - start)
            _ious(columns, start, start + length, box, ious)
            for i in range(length):
                n_overlaps += ious[i] >= thresh
            if n_overlaps:
                break
        if not n_overlaps:
            for side in range(4):
                columns[side, n_kept] = box[side]
            columns[4, n_kept] = (box[2] - box[0]) * (box[3] - box[1])
            kept[n_kept] = index
            n_kept += 1
            if n_kept == limit:
                break
    return kept[:n_kept]


@kernel
def _close_pairs(columns: Array, bbox: Array, label: Array, thresh: float) -> list[int]:
    ious, rows = np.empty(len(bbox), np.float32), []
    for later in range(len(bbox)):
        _ious(columns, 0, later, bbox[later], ious)
        for row in range(later):
            if ious[row] >= np.float32(thresh) and label[row] != label[later]:
                rows.append(row)
                rows.append(later)
    return rows


@kernel
def _best_overlaps(columns: Array, bbox: Array) -> tuple[Array, Array, Array]:
    n = columns.shape[1]
    best_box, best_iou = np.zeros(n, np.int64), np.zeros(n, columns.dtype)
    is_best, ious = np.zeros(n, np.bool_), np.empty(n, columns.dtype)
    for index in range(len(bbox)):
        _ious(columns, 0, n, bbox[index], ious)
        highest = 0.0
        for i in range(n):
            if ious[i] > highest:
                highest = ious[i]
            if ious[i] > best_iou[i]:
                best_box[i], best_iou[i] = index, ious[i]
        for i in range(n if highest > 0 else 0):
            is_best[i] |= ious[i] == highest
    return best_box, best_iou, is_best


@inline
def _best_free_anchor(ious: Array, matches: Array) -> int:
    best, best_iou = -1, 1e-6
    for i in range(len(ious)):
        if ious[i] > best_iou and matches[i] < 0:
            best, best_iou = i, ious[i]
    return best


@kernel
def _match_one_to_one_first(columns: Array, bbox: Array, thresh: float) -> Array:
    n = columns.shape[1]
    ious, matches = np.empty((len(bbox), n)), np.full(n, -1)
    # The best anchor still free for each box, or -1 once the box has taken one.
    candidates = np.empty(len(bbox), np.int64)
    for box in range(len(bbox)):
        _ious(columns, 0, n, bbox[box], ious[box])
        candidates[box] = _best_free_anchor(ious[box], matches)
    while True:
        winner, best = -1, (0.0, 0)
        for box in range(len(bbox)):
            if candidates[box] >= 0 and (ious[box, candidates[box]], -candidates[box]) > best:
                winner, best = box, (ious[box, candidates[box]], -candidates[box])
        if winner < 0:
            break
        anchor = candidates[winner]
        matches[anchor], candidates[winner] = winner, -1
        for box in range(len(bbox)):
            if candidates[box] == anchor:
                candidates[box] = _best_free_anchor(ious[box], matches)
    # Then each anchor that is still free takes its best box, if that reaches the threshold.
    matched_iou = np.zeros(n)
    for i in range(n):
        if matches[i] >= 0:
            matched_iou[i] = np.inf
    for box in range(len(bbox)):
        for i in range(n):
            if ious[box, i] >= thresh and ious[box, i] > matched_iou[i]:
                matches[i], matched_iou[i] = box, ious[box, i]
    return matches


def vote(kept: Array, candidates: Array, scores: Array, thresh: float) -> Array:
    """Each kept box as the mean by score of the candidates whose IoU with it reaches `thresh`."""
    voted = np.array(kept, np.float32, order="C")
    _vote(voted, np.array(candidates, np.float32, order="C"), scores.astype(np.float32), thresh)
    return voted


@kernel
def _vote(kept: Array, candidates: Array, scores: Array, thresh: float) -> None:
    for i in range(len(kept)):
        top, left, bottom, right = kept[i, 0], kept[i, 1], kept[i, 2], kept[i, 3]
        total = sum_top = sum_left = sum_bottom = sum_right = 0.0
        for j in range(len(candidates)):
            y0, x0, y1, x1 = candidates[j, 0], candidates[j, 1], candidates[j, 2], candidates[j, 3]
            height, width = min(bottom, y1) - max(top, y0), min(right, x1) - max(left, x0)
            if height > 0 and width > 0:
                both = (bottom - top) * (right - left) + (y1 - y0) * (x1 - x0)
                if height * width / (both - height * width) >= np.float32(thresh):
                    weight = np.float64(scores[j])
                    total += weight
                    sum_top, sum_left = sum_top + weight * y0, sum_left + weight * x0
                    sum_bottom, sum_right = sum_bottom + weight * y1, sum_right + weight * x1
        if total > 0:
            kept[i, 0], kept[i, 1] = sum_top / total, sum_left / total
            kept[i, 2], kept[i, 3] = sum_bottom / total, sum_right / total
