"""Computes COCO's AP with any measure of overlap: of masks, rotated boxes or keypoints."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from chainer_det.metrics.coco import IOUS
from chainer_det.metrics.precision import FALSE, HIT, UNCOUNTED, by_class, class_aps
from chainer_det.structures.boxes import Array
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Record

# Gives the overlaps of one detection with some true objects. Both are given by their rows.
Overlaps = Callable[[int, Array], Array]


class Matched(NamedTuple):
    """What became of one image's detections, which are sorted best first."""

    image_id: int | str
    true_label: Array  # Of the objects that count.
    label: Array
    score: Array
    rank: Array  # Among the image's detections of the same class.
    outcome: Array  # (thresholds, detections): HIT, FALSE or UNCOUNTED.


def match_shapes(truth: Record, has_shape: Array, found: Instances, overlaps: Overlaps) -> Matched:
    """Matches as pycocotools does. An object without a shape excuses one detection."""
    reusable = truth.crowd | truth.difficult
    ignored, taken = reusable | ~has_shape, np.zeros((len(IOUS), len(truth.bbox)), bool)
    order = np.argsort(-found.score, kind="stable")
    outcome, rank = np.full((len(IOUS), len(found)), FALSE, np.int8), np.zeros(len(found), np.int32)
    for label in np.unique(found.label):
        # The rows run backwards, since the last of equal objects wins.
        rows, own = np.flatnonzero(truth.label == label)[::-1], found.label[order] == label
        rank[own] = np.arange(own.sum())
        for position in np.flatnonzero(own).tolist() if len(rows) else ():
            overlap = overlaps(int(order[position]), rows)
            near, overlap = rows[overlap >= IOUS[0]], overlap[overlap >= IOUS[0]]
            if len(near):
                fits = (overlap >= IOUS[:, None]) & ~taken[:, near]
                has_match = fits.any(axis=1)
                best = near[np.where(fits, overlap - ignored[near], -np.inf).argmax(axis=1)]
                best = best[has_match]
                outcome[has_match, position] = np.where(ignored[best], UNCOUNTED, HIT)
                taken[has_match, best] = ~reusable[best]
    label, score = found.label[order], found.score[order]
    return Matched(truth.id, truth.label[~ignored], label, score, rank, outcome)


def class_ap(images: Sequence[Matched], n_classes: int, limit: float) -> Array:
    """Returns each class's AP in a row for each threshold. `limit` is for a class in an image."""
    images = sorted(images, key=lambda image: (isinstance(image.image_id, str), image.image_id))
    true_label, label, score, rank, outcome = (
        np.concatenate(column, axis=-1) for column in list(zip(*images))[1:]
    )
    order = np.argsort(-score, kind="stable")
    rankings = by_class(order[rank[order] < limit], label, n_classes)
    return class_aps(outcome, rankings, np.bincount(true_label, minlength=n_classes))
