"""Scores a model's predictions: boxes as VOC or COCO does, and class masks."""

import abc
import logging
from collections.abc import Sequence
from pathlib import Path

import chainer
import numpy as np
from chainer.training import Trainer

from chainer_det.config.kinds import Share
from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.data.tiles import Tiles
from chainer_det.errors import UserError
from chainer_det.metrics.precision import mean_of_known
from chainer_det.models.detector_model import DetectorModel, tasks_of
from chainer_det.runs.thresholds import save_threshold
from chainer_det.runtime.world import Alone, Communicator, on_main
from chainer_det.tasks.base import Results, Task
from chainer_det.tasks.boxes import BOXES, Boxes, BoxResults
from chainer_det.tasks.class_masks import CLASS_MASKS
from chainer_det.tasks.scoring import score_tasks
from chainer_det.training.evaluators.base import Evaluating, require_predictor
from chainer_det.training.snapshots.saving import BestModel, copy_of_weights

# The names under which ChainerCV reports COCO's twelve scores, in pycocotools' order.
_CHAINERCV_KEYS = [
    f"{metric}/iou={iou}/area={area}/max_dets={most}"
    for metric, iou, area, most in (
        *(("map", iou, "all", 100) for iou in ("0.50:0.95", "0.50", "0.75")),
        *(("map", "0.50:0.95", area, 100) for area in ("small", "medium", "large")),
        *(("mar", "0.50:0.95", "all", most) for most in (1, 10, 100)),
        *(("mar", "0.50:0.95", area, 100) for area in ("small", "medium", "large")),
    )
]

logger = logging.getLogger(__name__)


class DetectionEvaluator(Evaluating):
    """Scores the boxes, and any other task of the model that adds to each object.

    The main score is that of the last such task.
    """

    box_scores: tuple[str, ...] = ("map",)
    dataset: DetectionDataset
    last_pass: BoxResults | None = None  # `BestThreshold` takes these.
    _boxes = BOXES

    def __init__(
        self,
        dataset: DetectionDataset,
        model: chainer.Link,
        comm: Communicator | None = None,
        tiles: Tiles | None = None,
    ) -> None:
        _require_task(model, BOXES)
        self._predictor = require_predictor(dataset, model, tiles)
        self._others = [t for t in tasks_of(model) if t.member == BOXES.member and t != BOXES]
        self.main_score = [BOXES, *self._others][-1].main_score
        self.score_names = [*self.box_scores, *(key for t in self._others for key in t.titles)]
        self.dataset, self.comm = dataset, comm or Alone()

    @abc.abstractmethod
    def score(self, boxes: BoxResults) -> dict[str, float]: ...

    def evaluate(self) -> dict[str, float]:
        tasks = [self._boxes, *self._others]
        results, _ = score_tasks(tasks, self._predictor.detect, self.dataset, self.comm)
        return on_main(self.comm, lambda: self._report(*results.values()))

    def _report(self, boxes: Results, *others: Results) -> dict[str, float]:
        assert isinstance(boxes, BoxResults)
        self.last_pass = boxes
        return self.score(boxes) | {k: v for other in others for k, v in other.logged().items()}

    def _by_class(self, ap: np.ndarray) -> dict[str, float]:
        named = zip(self.dataset.label_names, ap.tolist())
        return {f"ap/{name}": value for name, value in named if not np.isnan(value)}


class DetectionVOCEvaluator(DetectionEvaluator):
    """Reports `map` and `ap/<class>`: the area under the curve, or VOC2007's 11 points."""

    def __init__(
        self,
        dataset: DetectionDataset,
        model: chainer.Link,
        use_07_metric: bool = False,
        iou_thresh: Share = 0.5,
        comm: Communicator | None = None,
        tiles: Tiles | None = None,
    ) -> None:
        super().__init__(dataset, model, comm, tiles)
        self._boxes = Boxes(use_07_metric, iou_thresh)

    def score(self, boxes: BoxResults) -> dict[str, float]:
        ap = boxes.voc_ap()
        return {"map": mean_of_known(ap), **self._by_class(ap)}


class DetectionCOCOEvaluator(DetectionEvaluator):
    """Reports `map` (IoU 0.5 to 0.95), `ap50`, `ap75`, `ap/<class>` and ChainerCV's twelve keys.

    These count 100 detections of a class in an image. `ap_all` and `ap50_all` count all.
    """

    _has_warned = False
    box_scores = ("map", "ap50", "ap75", "ap_all", "ap50_all")

    def score(self, boxes: BoxResults) -> dict[str, float]:
        scores = boxes.coco
        if scores.limit_notice and not self._has_warned:
            self._has_warned = True
            logger.warning(scores.limit_notice)
        summary, class_ap = scores.summary, scores.class_ap
        short = {"map": summary["ap"], "ap50": summary["ap50"], "ap75": summary["ap75"]}
        short |= scores.unlimited
        return short | dict(zip(_CHAINERCV_KEYS, summary.values())) | self._by_class(class_ap)


class BestThreshold(chainer.training.Extension):
    """Saves the threshold with the best F1 after each validation, for the weights that it saw."""

    priority = BestModel.priority + 1  # It runs first, so that the files of weights carry it.

    def __init__(self, evaluator: DetectionEvaluator, model: chainer.Link) -> None:
        self._evaluator, self._model = evaluator, model

    def __call__(self, trainer: Trainer) -> None:
        boxes, self._evaluator.last_pass = self._evaluator.last_pass, None
        if boxes and boxes.best_f1 and boxes.best_f1["f1"]:
            weights = copy_of_weights(trainer, self._model)
            save_threshold(Path(trainer.out), weights, boxes.threshold)


class SemanticSegmentationEvaluator(Evaluating):
    """Reports `miou`, `pixel_accuracy` and `mean_class_accuracy`.

    Each class, the background too, also gets `iou/<class>` and `class_accuracy/<class>`. For a
    dataset of `(img, label_map)`, `label_names` names the values of the maps, from 0.
    """

    main_score = CLASS_MASKS.main_score
    score_names = ("miou", "pixel_accuracy", "mean_class_accuracy")

    def __init__(
        self,
        dataset: Dataset,
        model: chainer.Link,
        label_names: Sequence[str] = (),
        comm: Communicator | None = None,
        tiles: Tiles | None = None,
    ) -> None:
        _require_task(model, CLASS_MASKS)
        self.dataset, self._names, self.comm = dataset, label_names, comm or Alone()
        self._predictor = require_predictor(self._with_masks(), model, tiles)

    def evaluate(self) -> dict[str, float]:
        dataset = self._with_masks()
        results, _ = score_tasks([CLASS_MASKS], self._predictor.detect, dataset, self.comm)
        return on_main(self.comm, lambda: self._report(results.get(CLASS_MASKS)))

    def _with_masks(self) -> DetectionDataset:
        if (dataset := CLASS_MASKS.labelled(self.dataset, self._names)) is None:
            raise UserError(
                f"{type(self).__name__} needs a dataset with `masks: true`, "
                "or one of (img, label_map)"
            )
        return dataset

    def _report(self, masks: Results | None) -> dict[str, float]:
        if masks is None:
            raise UserError(
                f"{type(self).__name__} has nothing to score: the model's `predict` returns no "
                "label maps, or every pixel of the data is void"
            )
        return masks.logged()


def _require_task(model: chainer.Link, task: Task) -> None:
    if isinstance(model, DetectorModel) and task not in model.tasks:
        by_masks = CLASS_MASKS in model.tasks
        suited = "SemanticSegmentationEvaluator" if by_masks else "Evaluator or ScoreEvaluator"
        raise ValueError(
            f"needs a model that predicts {task.name.replace('_', ' ')}; set it to null, or score "
            f"this {type(model).__name__} with {suited}"
        )
