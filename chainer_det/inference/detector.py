"""Defines `Detector`, which searches images and videos with a trained model."""

import contextlib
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
from chainer_det.data.frames import Frame, is_video
from chainer_det.data.tiles import Tiles
from chainer_det.data.validation.image_checks import MIN_CONTRAST
from chainer_det.errors import UserError
from chainer_det.inference.given_images import checked_for_predict, pixels_of
from chainer_det.inference.result import Classes, DetectionResult
from chainer_det.inference.sources import Reader, find_media, locate
from chainer_det.inference.thresholds import Thresholds, ThresholdSetting
from chainer_det.inference.tracking import WEAK_SHARE, Tracker, tracked, tracker_for
from chainer_det.kernels.plug import Kernels, use_kernels
from chainer_det.models.detector_model import (
    DetectorModel,
    Predictor,
    predictor_of,
    tasks_of,
    with_threshold,
)
from chainer_det.models.tiled import in_tiles
from chainer_det.runtime import gpu_settings
from chainer_det.runtime.gpu_settings import GPUSettings
from chainer_det.structures.boxes import Array
from chainer_det.structures.samples import Prediction, as_chainercv
from chainer_det.structures.threshold import Threshold
from chainer_det.tasks.boxes import BOXES
from chainer_det.tasks.scoring import BATCH_SIZE

Given = str | os.PathLike[str] | Image | np.ndarray
_MAX_BATCH_BYTES = 30_000_000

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
        self._is_threshold_set = False  # The caller may set it through `score_thresh` or a preset.
        self.thresholds = thresholds or Thresholds()
        self.stored = self.thresholds.stored

    def read_image(self, path: str | Path) -> Array:
        """Reads an image for `predict`, as the run's training images were read."""
        return images.to_chw(self.read_pixels(path))

    def read_pixels(self, path: str | Path) -> Array:
        """Reads an image as `read_image` does, but into HWC uint8."""
        pixels = images.read_pixels(path, self.image_rule)
        if np.ptp(pixels) < MIN_CONTRAST and images.probe(path, self.image_rule).is_deep:
            logger.warning(
                f"{path} reads as nearly blank: its values do not suit the run's "
                f"`data.pixel_range`, which is {self.image_rule.pixel_range}."
            )
        return pixels

    @overload
    def detect(  # type: ignore[overload-overlap]  # A str is a sequence too.
        self, source: Given, threshold: ThresholdSetting = None, classes: Classes = None
    ) -> DetectionResult: ...

    @overload
    def detect(
        self, source: Sequence[Given], threshold: ThresholdSetting = None, classes: Classes = None
    ) -> list[DetectionResult]: ...

    def detect(
        self,
        source: Given | Iterable[Given],
        threshold: ThresholdSetting = None,
        classes: Classes = None,
    ) -> DetectionResult | list[DetectionResult]:
        """Finds the objects in an image file, a PIL image or an HWC RGB array, or in a list.

        `threshold` is the lowest score, or "best", which is one for each class. By default it is a
        `score_thresh` that you have set, or else the config's `threshold`, or else the saved best,
        or else 0.5. `classes` names the classes to keep.
        """
        is_one = isinstance(source, str | os.PathLike | np.ndarray | bytes)
        if is_one or not isinstance(source, Iterable):
            return self.detect([cast(Given, source)], threshold, classes)[0]
        return list(self.search(map(self._frame, source), self.threshold(threshold), classes))

    def stream(
        self,
        source: str | int | os.PathLike[str],
        threshold: ThresholdSetting = None,
        classes: Classes = None,
        every: int = 1,
        track: bool = False,
    ) -> Iterator[DetectionResult]:
        """Yields a result for every `every`th frame of a video, a folder, a camera or a URL.

        With `track`, results have `track_ids`, which start anew in each video and each folder.
        """
        lowest, location = self.threshold(threshold), locate(source)
        media = find_media([location])
        reader = Reader(self.read_pixels, every, is_strict=location in media)
        for opened in reader.sources(media, as_sequences=track):
            tracker = tracker_for(lowest.value, opened.rate) if track else None
            yield from self.search(opened, lowest, classes, tracker, opened.is_live)

    def search(
        self,
        frames: Iterable[Frame],
        threshold: Threshold,
        classes: Classes = None,
        tracker: Tracker | None = None,
        is_live: bool = False,
    ) -> Iterator[DetectionResult]:
        """Yields each frame's result, in order. A live frame does not wait for a batch to fill."""
        if tracker:
            if BOXES not in self.tasks:
                raise UserError("tracking follows boxes, and this model predicts none")
            with_weak = self.search(frames, threshold.scaled(WEAK_SHARE), classes, None, is_live)
            yield from tracked(with_weak, tracker, threshold)
            return
        for batch in _batches(frames, 1 if is_live else BATCH_SIZE):
            for frame, found in zip(batch, self.find([frame.pixels for frame in batch], threshold)):
                found = replace(found, instances=found.instances.by_score())
                result = DetectionResult(
                    frame, found, self.label_names, threshold.lowest, self.tasks
                )
                yield result if classes is None else result.filter(classes)

    def threshold(self, requested: ThresholdSetting = None) -> Threshold:
        """Returns the threshold that `detect` would use, and where it comes from."""
        if requested is None and self._is_threshold_set:
            return Threshold(self.model.score_thresh, (), "as set")
        return self.thresholds.in_force(requested)

    def find(self, batch: Sequence[Array], threshold: Threshold) -> list[Prediction]:
        """Returns what reaches `threshold` in each HWC image, cut to that image."""
        self.require_predictor()
        # This makes a copy that shares the weights, since another thread may want other scores.
        predictor = with_threshold(cast(Predictor, predictor_of(self.model)), threshold.lowest)
        with self.computing():
            results = in_tiles(predictor, self.tiles).detect(batch)
        return [
            replace(result, instances=result.instances.clipped(pixels.shape[:2])).above(threshold)
            for pixels, result in zip(batch, results)
        ]

    def _frame(self, given: Given) -> Frame:
        if isinstance(given, str | os.PathLike):
            if is_video(Path(given)) or os.path.isdir(given):
                raise UserError(
                    f"{given}: `detect` takes images; `stream` takes videos and folders"
                )
            return Frame(self.read_pixels(Path(given)), os.fspath(given))
        return Frame(pixels_of(given, self.image_rule))

    def predict(self, imgs: Sequence[Array]) -> tuple[list[Array], list[Array], list[Array]]:
        """Returns the boxes, labels and scores of each CHW RGB image, as ChainerCV does."""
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
        """Selects the model's device, the run's kernels, and Chainer's settings for inference."""
        with (
            chainer.using_device(self.model.device),
            gpu_settings.applied(self._gpu),
            use_kernels(self._kernels, self._n_threads),
            chainer.using_config("train", False),
            chainer.no_backprop_mode(),
        ):
            yield

    def use_preset(self, preset: str) -> None:
        """Sets ChainerCV's thresholds: "visualize" keeps sure boxes, "evaluate" nearly all."""
        if hasattr(self.model, "use_preset"):
            self.model.use_preset(preset)
            self._is_threshold_set = True

    @property
    def score_thresh(self) -> float:
        return self.model.score_thresh

    @score_thresh.setter
    def score_thresh(self, value: float) -> None:
        self.model.score_thresh, self._is_threshold_set = value, True


def _batches(frames: Iterable[Frame], size: int) -> Iterator[list[Frame]]:
    """Groups up to `size` frames. Large ones go alone."""
    batch: list[Frame] = []
    for frame in frames:
        batch.append(frame)
        if len(batch) == size or sum(one.pixels.size for one in batch) > _MAX_BATCH_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch
