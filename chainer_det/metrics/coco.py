"""COCO's twelve scores and TIDE's kinds of error, through hotcoco."""

from collections.abc import Sequence
from typing import NamedTuple

import hotcoco
import numpy as np
from chainercv.utils import bbox_iou

from chainer_det.boxes import to_xywh
from chainer_det.metrics.truth import Truth
from chainer_det.metrics.voc import mean_of_known
from chainer_det.samples import Detections

# COCO's tools ignore a box whose area is outside the range being scored, but match it by IoU.
_OUTSIDE_EVERY_RANGE = 1e12
LIMIT = 100  # Of detections of one class in one image.
SIZE_LIMITS = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}  # Areas.
_TIDE_NAMES = {
    "class": "Cls",
    "location": "Loc",
    "both": "Both",
    "duplicate": "Dupe",
    "background": "Bkg",
    "miss": "Miss",
}


class ErrorCost(NamedTuple):
    n_errors: int
    ap50: float  # How much `ap50_all` would rise without this kind of error alone.


class CocoScores(NamedTuple):
    """NaN stands where there are no boxes to score."""

    summary: dict[str, float]  # In pycocotools' order.
    class_ap: np.ndarray
    class_ap50: np.ndarray
    unlimited: dict[str, float]  # `ap_all` and `ap50_all`, which count every detection.
    limit_notice: str | None  # Says so if the limit lowers the scores.
    size_ap50: dict[str, float]
    errors: dict[str, ErrorCost]  # Empty unless asked for.


def coco_scores(
    truths: Sequence[Truth],
    detections: Sequence[Detections],
    n_classes: int,
    with_errors: bool = False,
) -> CocoScores:
    """Crowds follow COCO's rule. Difficult boxes follow VOC's: they excuse only a match by IoU."""
    # Equal scores are ranked by image id, as in pycocotools.
    order = sorted(range(len(truths)), key=lambda i: (isinstance(truths[i].id, str), truths[i].id))
    truths, detections = [truths[i] for i in order], [detections[i] for i in order]
    # Numbered afresh from 1, since COCO's tools take the id 0 for "no match".
    annotations = [
        {"image_id": image, **entry}
        for image, (truth, found) in enumerate(zip(truths, detections), 1)
        for entry in _annotations(truth, found)
    ]
    truth_set = hotcoco.COCO(
        {
            "images": [{"id": i + 1, "width": 1, "height": 1} for i in range(len(truths))],
            "categories": [{"id": i + 1, "name": str(i)} for i in range(n_classes)],
            "annotations": [{"id": id, **entry} for id, entry in enumerate(annotations, 1)],
        }
    )
    found = Detections.joined(detections)
    image = np.repeat(np.arange(len(truths)) + 1, list(map(len, detections)))
    results = truth_set.load_res(
        np.column_stack([image, to_xywh(found.bbox), found.score, found.label + 1])
    )
    evaluation = hotcoco.COCOeval(truth_set, results, "bbox")
    most_found = max(_commonest_count(own.label) for own in detections)
    if most_found > LIMIT:
        evaluation.params.max_dets = [1, 10, LIMIT, most_found]
    evaluation.evaluate()
    evaluation.accumulate()
    accumulated = evaluation.eval
    # Axes: IoU threshold, (recall,) class, area range, most detections.
    precision, recall = (
        np.where(accumulated[key] < 0, np.nan, accumulated[key]) for key in ("precision", "recall")
    )
    with_all, precision = precision[..., 0, -1].mean(axis=1), precision[..., 2].mean(axis=1)
    sizes = list(enumerate(SIZE_LIMITS, 1))
    parts = {
        "ap": precision[..., 0],
        "ap50": precision[0, :, 0],
        "ap75": precision[5, :, 0],
        **{f"ap_{name}": precision[..., area] for area, name in sizes},
        **{f"ar{most}": recall[..., 0, at] for at, most in enumerate((1, 10, 100))},
        **{f"ar_{name}": recall[..., area, 2] for area, name in sizes},
    }
    summary = {name: mean_of_known(values) for name, values in parts.items()}
    unlimited = {"ap_all": mean_of_known(with_all), "ap50_all": mean_of_known(with_all[0])}
    most_true = max(_commonest_count(truth.label[~truth.crowd]) for truth in truths)
    notice = None
    if most_true > LIMIT or unlimited["ap50_all"] > summary["ap50"] + 0.005:
        cause = (
            f"one image has {most_true} boxes of one class"
            if most_true > LIMIT
            else "some right detections rank below that"
        )
        notice = (
            f"COCO's scores count only {LIMIT} detections of a class in an image, and {cause}. "
            f"Without that limit, ap50_all is {unlimited['ap50_all']:.3f} "
            f"and ap_all is {unlimited['ap_all']:.3f}."
        )
    return CocoScores(
        summary=summary,
        class_ap=parts["ap"].mean(axis=0),
        class_ap50=parts["ap50"],
        unlimited=unlimited,
        limit_notice=notice,
        size_ap50={name: mean_of_known(precision[0, :, area]) for area, name in sizes},
        errors=_error_costs(evaluation) if with_errors else {},
    )


def _error_costs(evaluation: hotcoco.COCOeval) -> dict[str, ErrorCost]:
    tide = evaluation.tide_errors(pos_thr=0.5, bg_thr=0.1)
    return {
        name: ErrorCost(tide["counts"].get(key, 0), tide["delta_ap"].get(key, 0.0))
        for name, key in _TIDE_NAMES.items()
    }


def _commonest_count(label: np.ndarray) -> int:
    return int(np.bincount(label).max(initial=0))


def _annotations(truth: Truth, detections: Detections) -> list[dict[str, object]]:
    difficult = truth.difficult & ~truth.crowd
    # COCO's tools match a box once, so a difficult one is repeated for each detection on it.
    repeats = np.ones(len(truth.bbox), int)
    if difficult.any():
        on_box = bbox_iou(detections.bbox, truth.bbox[difficult]) > 0.49
        repeats[difficult] = (on_box & (detections.label[:, None] == truth.label[difficult])).sum(0)
    areas = np.where(difficult, _OUTSIDE_EVERY_RANGE, truth.area)
    columns = (to_xywh(truth.bbox), truth.label, areas, truth.crowd)
    return [
        {"category_id": label + 1, "bbox": box, "area": area, "iscrowd": int(crowd)}
        for box, label, area, crowd in zip(*(c.repeat(repeats, axis=0).tolist() for c in columns))
    ]
