"""Computes COCO's average precision from detections that are already matched."""

from collections.abc import Sequence

import numpy as np

from chainer_det.structures.boxes import Array

HIT, FALSE, UNCOUNTED = 1, 0, -1  # The outcomes of a detection.
_RECALLS = np.linspace(0, 1, 101)


def by_class(order: Array, label: Array, n_classes: int) -> list[Array]:
    """Divides a ranking of detections into one for each class."""
    grouped = order[np.argsort(label[order], kind="stable")]
    return np.split(grouped, np.searchsorted(label[grouped], np.arange(n_classes + 1)))[1:-1]


def class_aps(outcome: Array, rankings: Sequence[Array], n_boxes: Array) -> Array:
    """Returns each class's AP, in a row for each row of `outcome`. `rankings` are `by_class`."""
    return np.array(
        [[_average_precision(row[own], n) for own, n in zip(rankings, n_boxes)] for row in outcome]
    )


def mean_of_known(values: Array) -> float:
    """Returns the mean of the values that are not NaN, or NaN if there are none."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else float("nan")


def _average_precision(outcome: Array, n_boxes: int) -> float:
    """Returns the AP of one class's outcomes, which come best first, or NaN without boxes."""
    if not n_boxes:
        return np.nan
    ranks = np.flatnonzero(outcome[outcome != UNCOUNTED]) + 1
    n_hits = np.arange(1, len(ranks) + 1)
    envelope = np.maximum.accumulate(np.append(n_hits / ranks, 0)[::-1])[::-1]
    return envelope[np.searchsorted(n_hits / n_boxes, _RECALLS)].mean()
