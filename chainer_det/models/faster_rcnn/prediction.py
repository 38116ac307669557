"""Prediction for every Faster R-CNN."""

import abc
from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np
from chainer.backends.cuda import to_cpu

from chainer_det.data.dataset import clip_boxes
from chainer_det.models import boxes
from chainer_det.models.inputs import fit_short_side, resized, round_up, stack_images

Array = np.ndarray


class TwoStagePrediction:
    """Images go through one at a time, so that none is padded to another's size."""

    min_size: int
    max_size: int
    stride: int
    mean: Array
    device: Any
    score_thresh: float
    nms_thresh: float

    @abc.abstractmethod
    def score_proposals(self, x: chainer.Variable, scale: float) -> tuple[Any, Any, Any]:
        """Proposals (R, 4), their offsets (R, classes, 4) in anchor sizes, and logits."""

    def predict(self, imgs: Sequence[Array]) -> tuple[list[Array], list[Array], list[Array]]:
        results = [self._detect(img) for img in imgs]
        return [r[0] for r in results], [r[1] for r in results], [r[2] for r in results]

    def _detect(self, img: Array) -> boxes.Detections:
        original = (img.shape[1], img.shape[2])
        size, scale = fit_short_side(original, self.min_size, self.max_size)
        x = stack_images([resized(img, size)], self.mean, self.device, round_up(size, self.stride))
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            rois, offsets, logits = map(to_cpu, self.score_proposals(chainer.as_variable(x), scale))
        bbox = boxes.decode(rois[:, None] * np.tile(np.divide(original, size), 2), offsets)
        bbox, label, score = boxes.select_detections(
            bbox.clip(0, np.tile(original, 2).astype(np.float32)),
            logits,
            self.score_thresh,
            self.nms_thresh,
        )
        has_area = clip_boxes(bbox, original)[1]
        return bbox[has_area], label[has_area], score[has_area]
