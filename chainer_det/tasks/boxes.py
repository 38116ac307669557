"""Defines the task of finding an upright box, a class and a score for each object."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.drawing.boxes import draw_boxes
from chainer_det.metrics.analysis import Analysis, Suspect
from chainer_det.metrics.coco import SIZE_LIMITS, CocoScores, coco_scores
from chainer_det.metrics.precision import mean_of_known
from chainer_det.metrics.voc import voc_average_precision
from chainer_det.runtime.progress import progress
from chainer_det.structures.boxes import Array, box_areas, to_xywh
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Prediction, Record, Sample
from chainer_det.structures.threshold import Threshold
from chainer_det.tasks.base import (
    Output,
    Results,
    Scores,
    Table,
    Task,
    numbers,
    score_table,
    share_table,
)

MAX_LABEL_ERRORS = 500
# A confident detection has at least the score of the best F1, kept within this range.
CONFIDENT_SCORES = 0.25, 0.5
_RARE = 20  # `check` points out a class with this many times fewer boxes than the commonest.
_N_COMPARED = 20  # An export is compared on this many of an image's best detections.

Measured = tuple[Record, Instances]  # An image's annotations and its detections.


@dataclass(frozen=True)
class Boxes(Task):
    """Finds upright boxes. Its two settings apply only to VOC's mAP."""

    use_07_metric: bool = False
    iou_thresh: float = 0.5

    name = "boxes"
    member = "instances"
    titles: ClassVar = {"map": "VOC mAP", "ap50": "AP50", "ap": "AP"}
    onnx_outputs: ClassVar = {
        "boxes": Output(np.float32, ("detections", 4)),
        "labels": Output(np.int32, ("detections",)),
        "scores": Output(np.float32, ("detections",)),
    }

    def labelled(
        self, dataset: Dataset, label_names: Sequence[str] = ()
    ) -> DetectionDataset | None:
        return dataset if isinstance(dataset, DetectionDataset) else None

    def describe(self, dataset: DetectionDataset) -> Scores:
        usable = [dataset.usable_boxes(i) for i in progress(range(len(dataset)), "Counting")]
        bbox, label = map(np.concatenate, zip(*usable))
        counts = np.bincount(label, minlength=len(dataset.label_names))
        sides = np.sqrt(box_areas(bbox))
        quantiles = np.quantile(sides, (0, 0.05, 0.5, 0.95, 1)).tolist() if len(sides) else []
        names = ("min", "p5", "median", "p95", "max")
        return {
            "boxes": dict(zip(dataset.label_names, counts.tolist())),
            "images_without_boxes": sum(not len(label) for _, label in usable),
            "box_sides": {name: round(side, 1) for name, side in zip(names, quantiles)},
        }

    def explain(self, counts: Scores, split: str) -> list[str | Table]:
        boxes = counts["boxes"]
        lines: list[str | Table] = [
            f"({counts['images_without_boxes']} without boxes), {sum(boxes.values())} boxes",
            share_table(list(boxes.items())),
        ]
        if sides := ", ".join(f"{key} {value:g}" for key, value in counts["box_sides"].items()):
            lines.append(f"box sides in pixels: {sides}")
        if absent := [name for name, count in boxes.items() if not count]:
            lines.append(f"warning: no boxes of {', '.join(absent)}")
        rare = [name for name, count in boxes.items() if 0 < _RARE * count < max(boxes.values())]
        if rare and split == "train":
            lines.append(f"warning: few boxes of {', '.join(rare)}, beside the commonest class")
        return lines

    def measure(self, dataset: DetectionDataset, i: int, found: Prediction) -> Measured:
        return dataset.record(i), found.instances

    def results(self, dataset: DetectionDataset, measured: Sequence[Measured]) -> "BoxResults":
        return BoxResults(self, dataset, measured)

    def table(self, scores: Scores) -> Table:
        headings = {"boxes": "boxes", "voc_ap": "VOC AP", "ap50": "AP50", "ap": "AP"}
        headings |= {"precision": "precision", "recall": "recall", "threshold": "threshold"}
        whole = scores | (scores["best_f1"] or {}) | {"voc_ap": scores["map"]}
        whole["boxes"] = sum(own["boxes"] for own in scores["classes"].values())
        last_row = {f"all ({scores['images']} images)": whole}
        return score_table("class", headings, scores["classes"], last_row)

    def draw(
        self, pixels: Array, shown: Sample | Prediction, label_names: Sequence[str], enlarge: bool
    ) -> Image:
        return draw_boxes(pixels, shown.instances, label_names, enlarge)

    def arrays(self, found: Prediction) -> dict[str, Any]:
        objects = found.instances
        xyxy = objects.bbox[:, [1, 0, 3, 2]]
        return {"xyxy": xyxy, "labels": objects.label, "scores": objects.score}

    def columns(self, found: Prediction) -> dict[str, list[Any]]:
        objects = found.instances
        return {
            "label": objects.label.tolist(),
            "bbox": to_xywh(objects.bbox).round(3).tolist(),
            "score": objects.score.astype(float).round(6).tolist(),
        }

    def exported(
        self, found: Prediction, outputs: Mapping[str, Array], n_classes: int
    ) -> Prediction:
        return replace(found, instances=exported_boxes(outputs))

    def agreement(self, ours: Sequence[Prediction], theirs: Sequence[Mapping[str, Array]]) -> float:
        matched: list[bool] = []
        for found, outputs in zip(ours, theirs):
            exported = exported_boxes(outputs)
            for pair in ((found.instances, exported), (exported, found.instances)):
                matched += [row.any() for row in same_detections(*pair)[1]]
        return float(np.mean(matched)) if matched else 0


BOXES = Boxes()


class BoxResults(Results):
    """Holds every image's boxes, since AP ranks detections across images."""

    def __init__(
        self, task: Boxes, dataset: DetectionDataset, measured: Sequence[Measured]
    ) -> None:
        self._task, self.dataset, self._names = task, dataset, dataset.label_names
        self.truths = [truth for truth, _ in measured]
        self.detections = [found for _, found in measured]

    def voc_ap(self) -> Array:
        settings = self._task.use_07_metric, self._task.iou_thresh
        return voc_average_precision(self.truths, self.detections, len(self._names), *settings)

    @functools.cached_property
    def analysis(self) -> Analysis:
        return Analysis(self.truths, self.detections, len(self._names))

    @functools.cached_property
    def coco(self) -> CocoScores:
        return coco_scores(self.truths, self.detections, len(self._names))

    @functools.cached_property
    def best_f1(self) -> dict[str, float] | None:
        return self.analysis.best_f1()

    @functools.cached_property
    def threshold(self) -> Threshold:
        """The score from which a detection counts, in precision, recall and the confusions."""
        return self.analysis.best_threshold() or Threshold(0.5)

    @functools.cached_property
    def suspects(self) -> list[Suspect]:
        return self.analysis.suspects(
            Threshold(float(np.clip(self.threshold.value, *CONFIDENT_SCORES)))
        )

    def confusion(self) -> Array:
        return self.analysis.confusion(self.threshold)

    def scores(self) -> Scores:
        voc_ap, coco, classes = self.voc_ap(), self.coco, {}
        scored = Instances.concat([Instances(t.bbox, t.label)[t.is_scored] for t in self.truths])
        sides = np.sqrt(box_areas(scored.bbox))
        for i, name in enumerate(self._names):
            own_sides = sides[scored.label == i]
            precision, recall = self.analysis.precision_and_recall(i, self.threshold)
            classes[name] = {"boxes": int(self.analysis.n_boxes[i])} | numbers(
                voc_ap=voc_ap[i],
                ap50=coco.class_ap50[i],
                ap=coco.class_ap[i],
                precision=precision,
                recall=recall,
                threshold=float(self.threshold.of(np.array(i))),
                box_side=np.median(own_sides) if len(own_sides) else np.nan,
            )
        areas = np.concatenate([truth.area[truth.is_scored] for truth in self.truths])
        return {
            **numbers(map=mean_of_known(voc_ap), **coco.summary, **coco.unlimited),
            "best_f1": self.best_f1,
            "classes": classes,
            "sizes": {
                name: {"boxes": int(np.sum((least <= areas) & (areas < most)))}
                | numbers(ap50=coco.size_ap50[name], ap=coco.summary[f"ap_{name}"])
                for name, (least, most) in SIZE_LIMITS.items()
            },
            "errors": {
                kind: {"count": cost.n_errors} | numbers(ap50=cost.ap50)
                for kind, cost in coco.errors().items()
            },
            "n_label_errors": len(self.suspects),
            "label_errors": list(map(self._label_error, self.suspects[:MAX_LABEL_ERRORS])),
        }

    def _label_error(self, suspect: Suspect) -> Scores:
        truth, found = self.truths[suspect.image], self.detections[suspect.image]
        box = suspect.true_box
        return {
            "image_id": truth.id,
            "file_name": truth.file,
            "bbox": to_xywh(found.bbox[[suspect.detection]])[0].round(1).tolist(),
            "score": suspect.score,
            "detected": self._names[found.label[suspect.detection]],
            "labelled": None if box is None else self._names[truth.label[box]],
        }


def exported_boxes(outputs: Mapping[str, Array]) -> Instances:
    return Instances(outputs["boxes"], outputs["labels"], score=outputs["scores"])


def same_detections(detections: Instances, others: Instances) -> tuple[Instances, Array]:
    """Returns the best `detections`, and which of `others` have each one's box, label and score."""
    best = detections.best(_N_COMPARED)
    is_same = (
        (np.abs(others.bbox - best.bbox[:, None]).max(axis=2) < 1)
        & (others.label == best.label[:, None])
        & (np.abs(others.score - best.score[:, None]) < 0.002 + 0.01 * best.score[:, None])
    )
    return best, is_same
