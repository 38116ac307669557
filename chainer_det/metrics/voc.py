"""Computes Pascal VOC's average precision, as ChainerCV does."""

from collections.abc import Sequence

import numpy as np
from chainercv.evaluations import calc_detection_voc_ap

from chainer_det.metrics.matching import NO_BOX, Boxes, match, nearest
from chainer_det.metrics.precision import FALSE, HIT, UNCOUNTED, by_class
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Record


def voc_average_precision(
    truths: Sequence[Record],
    detections: Sequence[Instances],
    n_classes: int,
    use_07_metric: bool = False,
    iou_thresh: float = 0.5,
) -> np.ndarray:
    """Returns each class's AP, or NaN for a class without boxes.

    Difficult boxes follow VOC's rule, and crowds COCO's.
    """
    true, found = Boxes.of(truths), Boxes.of(detections)
    crowd = np.concatenate([truth.crowd for truth in truths])
    difficult = np.concatenate([truth.difficult for truth in truths])
    score = np.concatenate([own.score for own in detections])
    # Equal scores fall as in ChainerCV, which sorts each image's class, and then each class.
    group = found.group
    grouped = np.argsort(group, kind="stable")
    groups = np.split(grouped, np.flatnonzero(np.diff(group[grouped])) + 1)
    order = np.concatenate([_best_first(rows, score) for rows in groups])

    own, _ = nearest(_inclusive(found), _inclusive(true), ~crowd)
    near = order[((own.box != NO_BOX) & (own.iou >= iou_thresh))[order]]
    # `order` goes image by image, so the first detection on a box is the surest.
    surest = near[np.unique(own.box[near], return_index=True)[1]]
    crowds, every = true.only(crowd), np.ones(crowd.sum(), bool)
    (in_crowd,) = match(found, crowds, order, [iou_thresh], every, every, every) != NO_BOX
    outcome = np.where(in_crowd, UNCOUNTED, FALSE)
    outcome[surest] = HIT
    outcome[near[difficult[own.box[near]]]] = UNCOUNTED

    n_boxes = np.bincount(true.label[~(crowd | difficult)], minlength=n_classes)
    precisions, recalls = [], []
    for rows, n in zip(by_class(order, found.label, n_classes), n_boxes):
        ranked = outcome[_best_first(rows, score)]
        n_hits = np.cumsum(ranked[ranked != UNCOUNTED])
        precisions.append(n_hits / np.arange(1, len(n_hits) + 1))
        recalls.append(n_hits / n if n else None)
    return calc_detection_voc_ap(precisions, recalls, use_07_metric)


def _best_first(rows: np.ndarray, score: np.ndarray) -> np.ndarray:
    return rows[score[rows].argsort()[::-1]]


def _inclusive(boxes: Boxes) -> Boxes:
    """Adds a row and a column to each box, since VOC counts the last ones as inside."""
    return boxes._replace(bbox=boxes.bbox + np.array([0, 0, 1, 1]))
