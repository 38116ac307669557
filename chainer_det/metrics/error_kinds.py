"""Sorts false detections into TIDE's kinds of error, and computes how much AP50 each costs."""

from typing import NamedTuple

import numpy as np

from chainer_det.metrics.matching import NO_BOX, Boxes, nearest
from chainer_det.metrics.precision import FALSE, HIT, UNCOUNTED, by_class, class_aps, mean_of_known
from chainer_det.structures.boxes import Array

_MATCH_IOU, _BACKGROUND_IOU = 0.5, 0.1


class ErrorCost(NamedTuple):
    n_errors: int
    ap50: float  # How much `ap50_all` would rise without this kind of error alone.


def error_costs(
    found: Boxes,
    true: Boxes,
    order: Array,
    matches: Array,
    outcome: Array,
    scored: Array,
    n_classes: int,
) -> dict[str, ErrorCost]:
    """Returns the count and the cost of each kind of error.

    `matches` and `outcome` are those at an IoU of 0.5. `scored` marks the boxes that count.
    """
    own, other = nearest(found, true, scored)
    # A false detection is of the first kind that fits it.
    tests = {
        "location": (own.iou >= _BACKGROUND_IOU) & (own.iou <= _MATCH_IOU),
        "class": other.iou >= _MATCH_IOU,
        "duplicate": own.iou >= _MATCH_IOU,
        "background": np.maximum(own.iou, other.iou) <= _BACKGROUND_IOU,
        "both": outcome == FALSE,
    }
    first = np.argmax(list(tests.values()), axis=0)
    errors = {kind: (outcome == FALSE) & (first == i) for i, kind in enumerate(tests)}
    # Mending an error of location or class finds a free box, if no surer error aims at that too.
    free = scored.copy()
    free[matches[outcome == HIT]] = False
    aim = np.select([errors["location"], errors["class"]], [own.box, other.box], NO_BOX)
    aiming = order[np.append(free, False)[aim[order]]]
    mended = aiming[np.unique(aim[aiming], return_index=True)[1]]
    missed = free.copy()
    missed[aim[mended]] = False

    def class_ap50(label: Array, outcome: Array, boxes: Array) -> Array:
        counts = np.bincount(true.label[boxes], minlength=n_classes)
        return class_aps(outcome[None], by_class(order, label, n_classes), counts)[0]

    before, costs = class_ap50(found.label, outcome, scored), {}

    def cost(wrong: Array, after: Array) -> ErrorCost:
        gain = mean_of_known(np.nan_to_num(after) - before) if scored.any() else 0.0
        return ErrorCost(int(wrong.sum()), gain)

    for kind in ("class", "location", "both", "duplicate", "background"):
        hits = mended[errors[kind][mended]]
        label, without = found.label.copy(), np.where(errors[kind], UNCOUNTED, outcome)
        label[hits], without[hits] = true.label[aim[hits]], HIT
        costs[kind] = cost(errors[kind], class_ap50(label, without, scored))
    costs["miss"] = cost(missed, class_ap50(found.label, outcome, scored & ~missed))
    return costs
