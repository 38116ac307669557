"""Computes COCO's twelve scores, as pycocotools does."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from chainer_det.metrics.error_kinds import ErrorCost, error_costs
from chainer_det.metrics.matching import NO_BOX, Boxes, candidates, match
from chainer_det.metrics.precision import FALSE, HIT, UNCOUNTED, by_class, class_aps, mean_of_known
from chainer_det.structures.boxes import box_areas
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Record

LIMIT = 100  # COCO counts this many detections of one class in one image.
SIZE_LIMITS = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}  # Areas.
IOUS = np.linspace(0.5, 0.95, 10)


class CocoScores(NamedTuple):
    """NaN stands where there are no boxes to score."""

    summary: dict[str, float]  # In pycocotools' order.
    class_ap: np.ndarray
    class_ap50: np.ndarray
    unlimited: dict[str, float]  # `ap_all` and `ap50_all`, which count every detection.
    limit_notice: str | None  # Says so if the limit lowers the scores.
    size_ap50: dict[str, float]
    errors: Callable[[], dict[str, ErrorCost]]  # Validation does without them, and saves the time.


def coco_scores(
    truths: Sequence[Record],
    detections: Sequence[Instances],
    n_classes: int,
) -> CocoScores:
    """Scores crowds by COCO's rule. A difficult box excuses only a match by IoU, as in VOC."""
    # Equal scores are ranked by image id, as in pycocotools.
    by_id = sorted(range(len(truths)), key=lambda i: (isinstance(truths[i].id, str), truths[i].id))
    truths, detections = [truths[i] for i in by_id], [detections[i] for i in by_id]
    true, found = Boxes.of(truths), Boxes.of(detections)
    crowd = np.concatenate([truth.crowd for truth in truths])
    flagged = crowd | np.concatenate([truth.difficult for truth in truths])
    true_area, area = np.concatenate([truth.area for truth in truths]), box_areas(found.bbox)
    order = np.argsort(-np.concatenate([own.score for own in detections]), kind="stable")
    in_images = order[np.argsort(found.group[order], kind="stable")]
    rank = _ranks(in_images, found.group)
    rankings, near = by_class(order, found.label, n_classes), candidates(found, true)

    def class_ap(outcome: np.ndarray, n_boxes: np.ndarray, limit: float) -> np.ndarray:
        """Returns each class's AP, with a row for each IoU threshold."""
        return class_aps(outcome, [own[rank[own] < limit] for own in rankings], n_boxes)

    def recall(outcome: np.ndarray, n_boxes: np.ndarray, limit: int) -> float:
        hits = np.bincount(found.label, (outcome == HIT).sum(axis=0) * (rank < limit), n_classes)
        return mean_of_known(hits[:n_classes] / np.where(n_boxes, n_boxes, np.nan)) / len(IOUS)

    def matched(low: float, high: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the matches, the outcomes and the counts of boxes for this range of areas."""
        ignored = flagged | (true_area < low) | (true_area > high)
        matches = match(found, true, in_images, IOUS, ignored, flagged, crowd, near)
        outcome = np.append(np.where(ignored, UNCOUNTED, HIT), FALSE).astype(np.int8)[matches]
        outcome[(matches == NO_BOX) & ((area < low) | (area > high))] = UNCOUNTED
        return matches, outcome, np.bincount(true.label[~ignored], minlength=n_classes)

    size_ap, size_recall = {}, {}
    for name, limits in SIZE_LIMITS.items():
        _, outcome, n_boxes = matched(*limits)
        size_ap[name] = class_ap(outcome, n_boxes, LIMIT)
        size_recall[name] = recall(outcome, n_boxes, LIMIT)
    matches, outcome, n_boxes = matched(0, np.inf)
    ap = class_ap(outcome, n_boxes, LIMIT)
    with_all = class_ap(outcome, n_boxes, np.inf) if (rank >= LIMIT).any() else ap
    summary = {
        "ap": mean_of_known(ap),
        "ap50": mean_of_known(ap[0]),
        "ap75": mean_of_known(ap[5]),
        **{f"ap_{name}": mean_of_known(values) for name, values in size_ap.items()},
        **{f"ar{most}": recall(outcome, n_boxes, most) for most in (1, 10, LIMIT)},
        **{f"ar_{name}": value for name, value in size_recall.items()},
    }
    unlimited = {"ap_all": mean_of_known(with_all), "ap50_all": mean_of_known(with_all[0])}
    return CocoScores(
        summary=summary,
        class_ap=ap.mean(axis=0),
        class_ap50=ap[0],
        unlimited=unlimited,
        limit_notice=_limit_notice(truths, summary["ap50"], unlimited),
        size_ap50={name: mean_of_known(values[0]) for name, values in size_ap.items()},
        errors=lambda: error_costs(found, true, order, matches[0], outcome[0], ~flagged, n_classes),
    )


def _ranks(order: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Counts how many of its group come before each detection. `order` sorts the groups."""
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - np.searchsorted(group[order], group[order])
    return rank


def _limit_notice(truths: Sequence[Record], ap50: float, unlimited: dict[str, float]) -> str | None:
    most_true = max(np.bincount(truth.label[~truth.crowd]).max(initial=0) for truth in truths)
    if most_true > LIMIT:
        cause = f"one image has {most_true} boxes of one class"
    elif unlimited["ap50_all"] > ap50 + 0.005:
        cause = "some right detections rank below that"
    else:
        return None
    return (
        f"COCO's scores count only {LIMIT} detections of a class in an image, and {cause}. "
        f"Without that limit, ap50_all is {unlimited['ap50_all']:.3f} "
        f"and ap_all is {unlimited['ap_all']:.3f}."
    )
