"""Declares what a built-in model offers, and makes a user's model look like one."""

import abc
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, Protocol

import chainer
import numpy as np
from chainer.backends.cuda import to_cpu

from chainer_det.data.images import to_chw
from chainer_det.errors import UserError
from chainer_det.models.backbones.base import check_backbone_weights, load_backbone_weights
from chainer_det.models.weights.layout import WeightLayout
from chainer_det.models.weights.npz import Arrays
from chainer_det.models.weights.pretrained import load_chainercv_model, require_source
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import Prediction, as_chainercv
from chainer_det.tasks.base import Task
from chainer_det.tasks.boxes import BOXES
from chainer_det.tasks.class_masks import CLASS_MASKS

# A user's `predict` gets float32 images at full size, so large ones go a few at a time.
_MAX_PIXELS_AT_ONCE = 16_000_000


class SelectionSettings(NamedTuple):
    score_thresh: float
    nms_thresh: float
    max_candidates: int | None
    vote_thresh: float | None
    max_detections: int | None
    lowest_score: float


class Predictor(Protocol):
    def detect(self, images: Iterable[Array]) -> list[Prediction]:
        """Predicts one batch of HWC RGB images from 0 to 255, of any real type.

        `images` may decode each when it is asked for; a predictor lets go of it before the next.
        """


class DetectorModel(chainer.Chain):
    """A `Predictor` that also has ChainerCV's `predict` and `use_preset`."""

    score_thresh: float
    sure_score = 0.5  # The `score_thresh` of the preset "visualize".
    # The `score_thresh` of the preset "evaluate". Whatever threshold is set, the candidates from
    # this score on are those that vote on a box or are joined across tiles.
    lowest_score = 0.01
    nms_thresh: float
    vote_thresh: float | None = None
    max_candidates: int | None = None  # This many of each class enter suppression.
    mean: Array  # (3, 1, 1): subtracted from the input.
    weight_layout: WeightLayout
    # `pretrained` goes to the backbone at this path, such as "extractor.base". Without a path, it
    # is a name in `published_urls`, a file of ChainerCV's, or what `from_timm` converts.
    backbone_path: str | None = None
    published_urls: Mapping[str, str] = {}
    from_timm: Callable[..., Arrays] | None = None
    max_detections: int | None = None  # The limit for one image.
    # Only these pairs of labels may be found with the same box. None allows all.
    sharing_labels: Sequence[tuple[int, int]] | None = None
    tasks: tuple[Task, ...] = (BOXES,)

    @abc.abstractmethod
    def detect(self, images: Iterable[Array]) -> list[Prediction]: ...

    @abc.abstractmethod
    def set_input_size(self, size: int | Size) -> None:
        """Makes the model predict at another size than it was built for, with the same weights."""

    def use_preset(self, preset: str) -> None:
        if preset not in ("visualize", "evaluate"):
            raise ValueError("preset must be visualize or evaluate")
        self.score_thresh = self.sure_score if preset == "visualize" else self.lowest_score

    def check_pretrained(self, source: str | Path) -> None:
        """Refuse a `pretrained` that cannot work, without downloading it."""
        if self.backbone_path:
            check_backbone_weights(attrgetter(self.backbone_path)(self), source)
        else:
            require_source(source, list(self.published_urls))

    def load_pretrained(self, source: str | Path, label_names: Sequence[str] | None = None) -> None:
        """Load `pretrained`. With `label_names`, a whole detector's classes are matched by name."""
        self.check_pretrained(source)
        if self.backbone_path:
            load_backbone_weights(attrgetter(self.backbone_path)(self), source)
        else:
            load_chainercv_model(
                self, source, self.published_urls, self.weight_layout, self.from_timm, label_names
            )

    def detection_limit(self) -> int | None:
        """Returns the most objects that it can find in one image, if there is a limit."""
        return self.max_detections

    def selection(self) -> SelectionSettings:
        """Return the settings for `select_detections`, in NumPy or in an ONNX graph."""
        return SelectionSettings(*(getattr(self, name) for name in SelectionSettings._fields))

    def predict(self, imgs: Sequence[Array]) -> tuple[list[Array], list[Array], list[Array]]:
        for img in imgs:
            if img.ndim != 3 or len(img) != 3:
                raise ValueError(
                    f"an image must have the shape (3, height, width), not {img.shape}"
                )
        return as_chainercv(self.detect(img.transpose(1, 2, 0) for img in imgs))


class _OwnPredictor:
    """Calls a user's `predict(imgs) -> (bboxes, labels, scores)`, or a segmenter's `-> masks`."""

    def __init__(self, model: chainer.Link) -> None:
        self.model = model

    def detect(self, images: Iterable[Array]) -> list[Prediction]:
        found: list[Prediction] = []
        waiting: list[Array] = []
        for image in images:
            waiting.append(to_chw(image))
            if sum(img[0].size for img in waiting) >= _MAX_PIXELS_AT_ONCE:
                found += self._predict(waiting)
                waiting = []
        return found + self._predict(waiting) if waiting else found

    def _predict(self, imgs: list[Array]) -> list[Prediction]:
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            results = list(self.model.predict(imgs))
        if len(results) == len(imgs) and all(map(_is_mask, results)):
            return [Prediction(class_mask=to_cpu(mask).astype(np.int16)) for mask in results]
        if len(results) != 3:
            raise UserError(
                f"{type(self.model).__name__}.predict must return (bboxes, labels, scores), "
                "or a list with one (height, width) array of integer classes for each image"
            )
        return [
            Prediction.of(np.asarray(bbox).reshape(-1, 4), np.asarray(label), np.asarray(score))
            for bbox, label, score in zip(*results)
        ]


def _is_mask(result: Array) -> bool:
    return getattr(result, "ndim", None) == 2 and result.dtype.kind in "iub"


def thresholds_of(predictor: Predictor) -> tuple[float, float]:
    """Returns the model's `score_thresh` and `lowest_score`. A user's model may have neither."""
    model = predictor.model if isinstance(predictor, _OwnPredictor) else predictor
    return getattr(model, "score_thresh", None) or 0, getattr(model, "lowest_score", 0)


def with_threshold(predictor: Predictor, score_thresh: float) -> Predictor:
    """Returns a predictor with the same weights and another threshold."""
    model = copy.copy(predictor.model if isinstance(predictor, _OwnPredictor) else predictor)
    model.score_thresh = score_thresh  # type: ignore[union-attr]
    return _OwnPredictor(model) if isinstance(predictor, _OwnPredictor) else model


def tasks_of(model: chainer.Link) -> tuple[Task, ...]:
    """Returns the model's tasks. A user's `predict` may give boxes or masks, so it gets both."""
    if isinstance(model, DetectorModel):
        return model.tasks
    return (BOXES, CLASS_MASKS) if predictor_of(model) else ()


def predictor_of(model: chainer.Link) -> Predictor | None:
    """Returns None for a user's model that has no `predict`."""
    if isinstance(model, DetectorModel) and type(model).predict is DetectorModel.predict:
        return model
    return _OwnPredictor(model) if hasattr(model, "predict") else None
