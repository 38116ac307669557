"""VOC's and COCO's scores of a model's boxes."""

import abc
import logging

import chainer
import numpy as np

from chainer_det.config.kinds import Share
from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.tiles import Tiles
from chainer_det.metrics.coco import coco_scores
from chainer_det.metrics.evaluation import BoxEvaluation
from chainer_det.metrics.voc import mean_of_known, voc_average_precision
from chainer_det.runtime.world import Alone, Communicator, on_main
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Record
from chainer_det.training.evaluators.base import Evaluating, require_predictor, run_evaluations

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
    main_score = "map"
    score_names: tuple[str, ...] = ("map",)
    dataset: DetectionDataset
    last_pass: BoxEvaluation | None = None  # For `BestThreshold`.

    def __init__(
        self,
        dataset: DetectionDataset,
        model: chainer.Link,
        comm: Communicator | None = None,
        tiles: Tiles | None = None,
    ) -> None:
        if not getattr(model, "predicts_boxes", True):
            raise ValueError("needs boxes, but the model's `detection` is off")
        self._predictor = require_predictor(dataset, model, tiles)
        self.dataset, self.comm = dataset, comm or Alone()

    @abc.abstractmethod
    def score(self, truths: list[Record], detections: list[Instances]) -> dict[str, float]: ...

    def evaluate(self) -> dict[str, float]:
        boxes = self.last_pass = BoxEvaluation()
        run_evaluations([boxes], self._predictor, self.dataset, self.comm)
        return on_main(self.comm, lambda: self.score(*boxes.result()))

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
        self.use_07_metric, self.iou_thresh = use_07_metric, iou_thresh

    def score(self, truths: list[Record], detections: list[Instances]) -> dict[str, float]:
        n_classes = len(self.dataset.label_names)
        ap = voc_average_precision(
            truths, detections, n_classes, self.use_07_metric, self.iou_thresh
        )
        return {"map": mean_of_known(ap), **self._by_class(ap)}


class DetectionCOCOEvaluator(DetectionEvaluator):
    """Reports `map` (IoU 0.5 to 0.95), `ap50`, `ap75`, `ap/<class>` and ChainerCV's twelve keys.

    These count 100 detections of a class in an image. `ap_all` and `ap50_all` count all.
    """

    _has_warned = False
    score_names = ("map", "ap50", "ap75", "ap_all", "ap50_all")

    def score(self, truths: list[Record], detections: list[Instances]) -> dict[str, float]:
        scores = coco_scores(truths, detections, len(self.dataset.label_names))
        if scores.limit_notice and not self._has_warned:
            self._has_warned = True
            logger.warning(scores.limit_notice)
        summary, class_ap = scores.summary, scores.class_ap
        short = {"map": summary["ap"], "ap50": summary["ap50"], "ap75": summary["ap75"]}
        short |= scores.unlimited
        return short | dict(zip(_CHAINERCV_KEYS, summary.values())) | self._by_class(class_ap)
