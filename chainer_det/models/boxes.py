"""Box offsets as both detector families predict them, and from scores to detections."""

import math

import numpy as np
from chainercv.utils import bbox_iou, non_maximum_suppression

Array = np.ndarray
Detections = tuple[Array, Array, Array]  # bbox, label, score.

MAX_LOG_SCALE = math.log(1000 / 16)


def encode(anchors: Array, bbox: Array) -> Array:
    """The shift of the centre in anchor sizes, and the logarithm of the size ratio."""
    anchor_size, size = anchors[:, 2:] - anchors[:, :2], bbox[:, 2:] - bbox[:, :2]
    shift = (bbox[:, :2] + size / 2 - anchors[:, :2] - anchor_size / 2) / anchor_size
    return np.hstack([shift, np.log(size / anchor_size)]).astype(np.float32)


def decode(anchors: Array, offsets: Array) -> Array:
    """The inverse of `encode`. Leading axes broadcast."""
    anchor_size = anchors[..., 2:] - anchors[..., :2]
    centre = anchors[..., :2] + anchor_size * (0.5 + offsets[..., :2])
    half = anchor_size * np.exp(np.minimum(offsets[..., 2:], MAX_LOG_SCALE)) / 2
    return np.concatenate([centre - half, centre + half], axis=-1).astype(np.float32)


def softmax(logits: Array) -> Array:
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def select_detections(
    bbox: Array,
    logits: Array,
    score_thresh: float,
    nms_thresh: float | None,
    max_candidates: int | None = None,
    max_detections: int | None = None,
    vote_thresh: float | None = None,
) -> Detections:
    """Threshold and suppress each class. `bbox` is (R, 4), or (R, classes, 4) with background.

    With `vote_thresh`, a box becomes the mean by score of the candidates with that IoU or more.
    """
    scores = np.ascontiguousarray(softmax(logits.astype(np.float32, copy=False)).T)
    boxes, labels, kept_scores = [], [], []
    for number, score in enumerate(scores[1:]):
        rows = np.flatnonzero(score >= score_thresh)
        rows = rows[np.argsort(-score[rows], kind="stable")[:max_candidates]]
        candidates = bbox[rows] if bbox.ndim == 2 else bbox[rows, number + 1]
        keep = (
            slice(None) if nms_thresh is None else non_maximum_suppression(candidates, nms_thresh)
        )
        boxes.append(candidates[keep])
        if vote_thresh and len(rows):
            votes = (bbox_iou(boxes[-1], candidates) >= vote_thresh) * score[rows]
            total = votes.sum(axis=1, keepdims=True)
            boxes[-1] = np.where(total > 0, votes @ candidates / total.clip(1e-30), boxes[-1])
        kept_scores.append(score[rows][keep])
        labels.append(np.full(len(boxes[-1]), number, np.int32))
    bbox, label, score = np.concatenate(boxes), np.concatenate(labels), np.concatenate(kept_scores)
    if max_detections is not None and len(score) > max_detections:
        best = np.sort(np.argsort(-score, kind="stable")[:max_detections])
        return bbox[best], label[best], score[best]
    return bbox, label, score
