"""Turns a network's outputs into detections: box offsets, thresholds and suppression."""

from collections.abc import Sequence

import numpy as np
from chainercv.utils import non_maximum_suppression

from chainer_det.kernels.cpu.boxes import close_pairs, vote
from chainer_det.structures.boxes import MAX_LOG_SCALE, Array, paired_ious
from chainer_det.structures.instances import Column, Instances

# Long objects that lie diagonally side by side have upright boxes that overlap by up to this IoU.
NEIGHBOURS_IOU = 0.7
SAME_BOX_IOU = 0.8  # From this IoU on, detections of different classes count as one object.

LabelPairs = Sequence[tuple[int, int]]


def encode(anchors: Array, bbox: Array) -> Array:
    """Returns the shift of the centre in anchor sizes, and the logarithm of the size ratio."""
    anchor_size, size = anchors[:, 2:] - anchors[:, :2], bbox[:, 2:] - bbox[:, :2]
    shift = (bbox[:, :2] + size / 2 - anchors[:, :2] - anchor_size / 2) / anchor_size
    return np.hstack([shift, np.log(size / anchor_size)]).astype(np.float32)


def decode(anchors: Array, offsets: Array) -> Array:
    """Inverts `encode`. Leading axes broadcast."""
    anchor_size = anchors[..., 2:] - anchors[..., :2]
    centre = anchors[..., :2] + anchor_size * (0.5 + offsets[..., :2])
    half = anchor_size * np.exp(np.minimum(offsets[..., 2:], MAX_LOG_SCALE)) / 2
    return np.concatenate([centre - half, centre + half], axis=-1).astype(np.float32)


def class_scores(logits: Array) -> Array:
    """Returns the softmax over the last axis, without the background that comes first there."""
    logits = logits.astype(np.float32, copy=False)
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return (odds / odds.sum(axis=-1, keepdims=True))[..., 1:]


def sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float32, copy=False)))


def select_detections(
    bbox: Array,
    scores: Array,
    score_thresh: float,
    nms_thresh: float | None,
    max_candidates: int | None = None,
    vote_thresh: float | None = None,
    limit: int | None = None,
    lowest_voter: float = 0,
    **fields: Column,
) -> Instances:
    """Thresholds and suppresses each class. `scores` is (R, C), and `bbox` (R, 4) or (R, C, 4).

    With `vote_thresh`, a box becomes the mean by score of the candidates with that IoU or more.
    Those with a score of `lowest_voter` or more take part, so `score_thresh` never moves a box.
    At most `limit` detections are kept: the best of all classes.
    Each of `fields` has R rows, and a detection gets the row of its candidate.
    """
    parts, lowest = [], min(score_thresh, lowest_voter) if vote_thresh else score_thresh
    for label, score in enumerate(np.ascontiguousarray(scores.T)):
        rows = np.flatnonzero(score >= lowest)
        rows = rows[np.argsort(-score[rows], kind="stable")[:max_candidates]]
        candidates = bbox[rows] if bbox.ndim == 2 else bbox[rows, label]
        ranked = score[rows]
        keep = np.flatnonzero(ranked >= score_thresh)
        if nms_thresh is not None:
            keep = non_maximum_suppression(candidates[keep], nms_thresh, limit=limit)
        keep = keep[:limit]
        kept, votes = candidates[keep], ranked >= lowest_voter
        if vote_thresh:
            voted = votes[keep]
            kept[voted] = vote(kept[voted], candidates[votes], ranked[votes], vote_thresh)
        parts.append((kept, np.full(len(kept), label, np.int32), ranked[keep], rows[keep]))
    kept, labels, kept_scores, rows = map(np.concatenate, zip(*parts))
    found = Instances(kept, labels, score=kept_scores, row=rows).best(limit)
    rows = found.fields["row"]
    return found.without("row").replace(**{name: field[rows] for name, field in fields.items()})


def with_one_class_each(found: Instances, exempt: LabelPairs | None) -> Instances:
    """Drops each detection whose box is nearly that of a surer one of another class.

    The `exempt` pairs of labels may share a box. With None, all may.
    """
    if exempt is None:
        return found
    order, keep = np.argsort(-found.score, kind="stable"), np.ones(len(found), bool)
    pairs = order[close_pairs(found.bbox[order], found.label[order], SAME_BOX_IOU)]
    allowed = set(map(frozenset, exempt))
    for row, labels in zip(pairs[:, 1].tolist(), found.label[pairs].tolist()):
        keep[row] &= frozenset(labels) in allowed
    return found[keep]


def without_rotated_repeats(found: Instances, nms_thresh: float) -> Instances:
    """Finishes the suppression of rotated boxes, whose upright ones went by `NEIGHBOURS_IOU`.

    A detection goes if a better one of its class that stays overlaps it by more than `nms_thresh`,
    and also holds its centre. A neighbour's centre lies outside.
    """
    points, keep = found.fields["corners"].points, np.ones(len(found), bool)
    centres, sides = points.mean(axis=1), points[:, [1, 3]] - points[:, :1]
    order = np.argsort(-found.score, kind="stable")
    for label in np.unique(found.label):
        rows = order[found.label[order] == label]
        bbox = found.bbox[rows]
        for place, row in enumerate(rows.tolist()):
            better = rows[:place][paired_ious(bbox[:place], bbox[place]) > nms_thresh]
            better = better[keep[better]]
            reach = np.abs((sides[better] * (centres[row] - centres[better])[:, None]).sum(axis=2))
            keep[row] = not (2 * reach < np.square(sides[better]).sum(axis=2)).all(axis=1).any()
    return found[keep]
