"""Predicts with any Faster R-CNN."""

import abc
from collections.abc import Iterable

import chainer
import numpy as np
from chainer.backends.cuda import to_cpu

from chainer_det.models import decoding
from chainer_det.models.detector_model import DetectorModel
from chainer_det.models.inputs import fit_short_side, resized, round_up, stack_images
from chainer_det.models.weights.layout import ClassRows
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import Prediction

CLASS_ROWS = (ClassRows(r"(head/(score|cls_loc)|bbox_head/(conf|loc))/[Wb]"),)


class TwoStagePrediction(DetectorModel):
    """Images go through one at a time, so that none is padded to another's size."""

    sure_score, lowest_score = 0.7, 0.05  # These are ChainerCV's presets.
    min_size: int
    max_size: int
    stride: int

    @abc.abstractmethod
    def score_proposals(self, x: chainer.Variable, scale: float) -> tuple[Array, Array, Array]:
        """Return proposals (R, 4), their offsets (R, classes, 4) in anchor sizes, and logits."""

    def set_input_size(self, size: int | Size) -> None:
        """One number is the new `min_size`, and `max_size` follows it."""
        if isinstance(size, int):
            size = (size, round(self.max_size * size / self.min_size))
        self.min_size, self.max_size = sorted(size)

    def detect(self, images: Iterable[Array]) -> list[Prediction]:
        return list(map(self._detect, images))

    def _detect(self, image: Array) -> Prediction:
        original = (image.shape[0], image.shape[1])
        size, scale = fit_short_side(original, self.min_size, self.max_size)
        padded = round_up(size, self.stride)
        x = stack_images([resized(image, size)], self.mean, self.device, padded)
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            rois, offsets, logits = map(to_cpu, self.score_proposals(chainer.as_variable(x), scale))
        bbox = decoding.decode(
            rois[:, None] * np.tile(np.divide(original, size), 2), offsets[:, 1:]
        )
        found = decoding.select_detections(
            bbox.clip(0, np.tile(original, 2).astype(np.float32)),
            decoding.class_scores(logits),
            *self.selection(),
        )
        return Prediction(found.clipped(original))
