"""A trained model, ready to search images."""

import contextlib
import copy
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, overload

import chainer
import numpy as np
from PIL.Image import Image

from chainer_det.data import images
from chainer_det.data.tiles import Tiles
from chainer_det.data.validation.image_checks import MIN_CONTRAST
from chainer_det.errors import UserError
from chainer_det.inference.given_images import checked_for_predict, pixels_of
from chainer_det.inference.result import DetectionResult
from chainer_det.inference.thresholds import Threshold, Thresholds, ThresholdSetting
from chainer_det.kernels.plug import Kernels, use_kernels
from chainer_det.models.detector_model import DetectorModel, Predictor, predictor_of, tasks_of
from chainer_det.models.tiled import in_tiles
from chainer_det.runtime import gpu_settings
from chainer_det.runtime.gpu_settings import GPUSettings
from chainer_det.structures.boxes import Array
from chainer_det.structures.samples import Prediction, as_chainercv
from chainer_det.tasks.scoring import BATCH_SIZE

Source = str | os.PathLike[str] | Image | np.ndarray

logger = logging.getLogger(__name__)


class Detector:
    """A trained model with its class names. `model` is the Chainer link."""

    def __init__(
        self,
        model: chainer.Link,
        info: dict[str, Any],
        kernels: Kernels,
        n_threads: int,
        image_rule: images.ImageRule = images.DEFAULT_RULE,
        tiles: Tiles | None = None,
        thresholds: Thresholds | None = None,
        gpu: GPUSettings | None = None,
    ) -> None:
        predictor = predictor_of(model)
        self.model, self.tiles, self.tasks = model, tiles, tasks_of(model)
        self.predictor = in_tiles(predictor, tiles) if predictor else None
        self.label_names: tuple[str, ...] = tuple(info["label_names"] or map(str, range(1000)))
        self.category_ids: dict[str, int | str] = info["category_ids"]
        self._kernels, self._n_threads, self._gpu = kernels, n_threads, gpu or GPUSettings()
        self.image_rule = image_rule
        self._is_threshold_set = False  # By the caller, through `score_thresh` or a preset.
        self.thresholds = thresholds or Thresholds()
        self.stored = self.thresholds.stored

    def read_image(self, path: str | Path) -> Array:
        """An image for `predict`, read as the run's training images were."""
        return images.to_chw(self.read_pixels(path))

    def read_pixels(self, path: str | Path) -> Array:
        """As `read_image`, but HWC uint8."""
        pixels = images.read_pixels(path, self.image_rule)
        if np.ptp(pixels) < MIN_CONTRAST and images.probe(path, self.image_rule).is_deep:
            logger.warning(
                f"{path} reads as nearly blank: its values do not suit the run's "
                f"`data.pixel_range`, which is {self.image_rule.pixel_range}."
            )
        return pixels

    @overload
    def detect(  # type: ignore[overload-overlap]  # A str is a sequence too.
        self, source: Source, threshold: ThresholdSetting = None
    ) -> DetectionResult: ...

    @overload
    def detect(
        self, source: Sequence[Source], threshold: ThresholdSetting = None
    ) -> list[DetectionResult]: ...

    def detect(
        self, source: Source | Iterable[Source], threshold: ThresholdSetting = None
    ) -> DetectionResult | list[DetectionResult]:
        """The objects in an image file, a PIL image or an HWC RGB array. A list gives a list.

        `threshold` is the lowest score, or "best". By default it is a `score_thresh` that you have
        set, or else the config's `threshold`, or else the saved best, or else 0.5.
        """
        is_one = isinstance(source, str | os.PathLike | np.ndarray | bytes)
        if is_one or not isinstance(source, Iterable):
            return self.detect([cast(Source, source)], threshold)[0]
        lowest, sources, results = self.threshold(threshold).value, list(source), []
        for start in range(0, len(sources), BATCH_SIZE):
            batch = [self._pixels(item) for item in sources[start : start + BATCH_SIZE]]
            for pixels, found in zip(batch, self.find(batch, lowest)):
                found = replace(found, instances=found.instances.by_score())
                results.append(DetectionResult(pixels, found, self.label_names, lowest, self.tasks))
        return results

    def threshold(self, requested: ThresholdSetting = None) -> Threshold:
        """The one that `detect` uses."""
        if requested is None and self._is_threshold_set:
            return Threshold(self.model.score_thresh, "as set")
        return self.thresholds.in_force(requested)

    def find(self, batch: Sequence[Array], threshold: float) -> list[Prediction]:
        """For HWC images: the detections that reach `threshold`, cut to their image."""
        self.require_predictor()
        model = copy.copy(self.model)  # Shares the weights. Another thread may want other scores.
        model.score_thresh = threshold
        with self.computing():
            results = in_tiles(cast(Predictor, predictor_of(model)), self.tiles).detect(batch)
        return [
            replace(result, instances=result.instances.clipped(pixels.shape[:2])).above(threshold)
            for pixels, result in zip(batch, results)
        ]

    def _pixels(self, source: Source) -> Array:
        if isinstance(source, str | os.PathLike):
            return self.read_pixels(Path(source))
        return pixels_of(source, self.image_rule)

    def predict(self, imgs: Sequence[Array]) -> tuple[list[Array], list[Array], list[Array]]:
        """CHW RGB images from 0 to 255, to the boxes, labels and scores of each."""
        predictor = self.require_predictor()
        imgs = checked_for_predict(imgs, isinstance(self.model, DetectorModel))
        with self.computing():
            if self.tiles:
                return as_chainercv(predictor.detect(img.transpose(1, 2, 0) for img in imgs))
            return self.model.predict(imgs)

    def require_predictor(self) -> Predictor:
        if self.predictor is None:
            raise UserError(f"the model {type(self.model).__name__} has no `predict` method")
        return self.predictor

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """The model's device, the run's kernels, and Chainer's settings for inference."""
        with (
            chainer.using_device(self.model.device),
            gpu_settings.applied(self._gpu),
            use_kernels(self._kernels, self._n_threads),
            chainer.using_config("train", False),
            chainer.no_backprop_mode(),
        ):
            yield

    def use_preset(self, preset: str) -> None:
        """ChainerCV's thresholds: "visualize" keeps sure detections, "evaluate" nearly all."""
        if hasattr(self.model, "use_preset"):
            self.model.use_preset(preset)
            self._is_threshold_set = True

    @property
    def score_thresh(self) -> float:
        return self.model.score_thresh

    @score_thresh.setter
    def score_thresh(self, value: float) -> None:
        self.model.score_thresh, self._is_threshold_set = value, True
