"""The figures that `eval --json` prints, from a dataset and what was found in it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from chainer_det.config.components import components_in
from chainer_det.config.tree import Section
from chainer_det.data.dataset import DetectionDataset
from chainer_det.inference.sinks.detections_file import result_rows
from chainer_det.metrics.analysis import Analysis, Suspect, is_scored
from chainer_det.metrics.coco import SIZE_LIMITS, CocoScores, coco_scores
from chainer_det.metrics.segmentation import MaskScores
from chainer_det.metrics.voc import mean_of_known, voc_average_precision
from chainer_det.structures.boxes import Array, to_xywh
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Record

Scores = dict[str, Any]  # A JSON object; docs/scoring.md lists its keys.

MAX_LABEL_ERRORS = 500
# A confident detection has at least the score of the best F1, kept within this range.
CONFIDENT_SCORES = 0.25, 0.5


@dataclass
class ScoredBoxes:
    """What the report and `detections.json` need besides the scores."""

    dataset: DetectionDataset
    detections: list[Instances]
    analysis: Analysis
    threshold: float  # That of the best F1.
    suspects: list[Suspect]  # Those of the scores' `label_errors`, in the same order.
    category_ids: Mapping[str, int | str]
    limit_notice: str | None  # If COCO's limit of detections lowers the scores.

    def results(self) -> Iterator[Mapping[str, object]]:
        for i, found in enumerate(self.detections):
            record = self.dataset.record(i)
            yield from result_rows(
                record.id, record.file, found, self.dataset.label_names, self.category_ids
            )


@dataclass
class ScoredRun:
    """Without a dataset, the model finds neither boxes nor masks, and the scores are flat."""

    scores: Scores
    dataset: DetectionDataset | None = None
    boxes: ScoredBoxes | None = None
    masks: Mapping[int, Array] = field(default_factory=dict)  # Predicted, for a few images.
    facts: Scores = field(default_factory=dict)  # Which weights these are, and what was not scored.


def score_boxes(
    config: Section, dataset: DetectionDataset, detections: list[Instances]
) -> tuple[Scores, ScoredBoxes]:
    names, truths = dataset.label_names, [dataset.record(i) for i in range(len(dataset))]
    voc_ap = voc_average_precision(truths, detections, len(names), **_voc_settings(config))
    coco = coco_scores(truths, detections, len(names), with_errors=True)
    analysis = Analysis(truths, detections, len(names))
    best_f1 = analysis.best_f1()
    threshold = best_f1["threshold"] if best_f1 else 0.5
    classes = {}
    for i, name in enumerate(names):
        precision, recall = analysis.precision_and_recall(i, threshold)
        classes[name] = {"boxes": int(analysis.n_boxes[i])} | _numbers(
            voc_ap=voc_ap[i],
            ap50=coco.class_ap50[i],
            ap=coco.class_ap[i],
            precision=precision,
            recall=recall,
        )
    suspects = analysis.suspects(float(np.clip(threshold, *CONFIDENT_SCORES)))
    listed = suspects[:MAX_LABEL_ERRORS]
    scores = {
        "images": len(dataset),
        **_numbers(map=mean_of_known(voc_ap), **coco.summary, **coco.unlimited),
        "best_f1": best_f1,
        "classes": classes,
        "sizes": _by_size(truths, coco),
        "errors": {
            kind: {"count": cost.n_errors} | _numbers(ap50=cost.ap50)
            for kind, cost in coco.errors.items()
        },
        "n_label_errors": len(suspects),
        "label_errors": [
            _label_error(s, truths[s.image], detections[s.image], names) for s in listed
        ],
    }
    return scores, ScoredBoxes(
        dataset, detections, analysis, threshold, listed, dataset.category_ids, coco.limit_notice
    )


def score_masks(masks: MaskScores, names: Sequence[str]) -> Scores:
    """Classes that are neither labelled nor predicted are left out."""
    classes = {
        name: {"pixels": int(pixels)} | _numbers(iou=iou, accuracy=accuracy)
        for name, pixels, iou, accuracy in zip(names, masks.pixels, masks.iou, masks.class_accuracy)
        if not math.isnan(iou)
    }
    return {**_numbers(**masks.summary), "mask_classes": classes}


def _by_size(truths: Sequence[Record], coco: CocoScores) -> Scores:
    areas = np.concatenate([truth.area[is_scored(truth)] for truth in truths])
    return {
        name: {"boxes": int(np.sum((least <= areas) & (areas < most)))}
        | _numbers(ap50=coco.size_ap50[name], ap=coco.summary[f"ap_{name}"])
        for name, (least, most) in SIZE_LIMITS.items()
    }


def _label_error(suspect: Suspect, truth: Record, found: Instances, names: Sequence[str]) -> Scores:
    return {
        "image_id": truth.id,
        "file_name": truth.file,
        "bbox": to_xywh(found.bbox[[suspect.detection]])[0].round(1).tolist(),
        "score": suspect.score,
        "detected": names[found.label[suspect.detection]],
        "labelled": None if suspect.true_box is None else names[truth.label[suspect.true_box]],
    }


def _voc_settings(config: Section) -> dict[str, Any]:
    """Those of the run's own evaluator, so that `map` is the figure in its log."""
    for node in components_in(config.get("extensions")):
        if node["type"].endswith("DetectionVOCEvaluator"):
            return {key: node[key] for key in ("use_07_metric", "iou_thresh") if key in node}
    return {}


def _numbers(**values: float) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {key: None if math.isnan(value) else float(value) for key, value in values.items()}
