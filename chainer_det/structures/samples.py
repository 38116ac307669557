"""Defines an image's annotations, the sample that a model learns from, and its prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from chainer_det.structures.boxes import Array, Size, box_areas
from chainer_det.structures.instances import Column, Instances
from chainer_det.structures.threshold import Threshold

VOID = -1  # In a class mask: no class is known here.
SCORING_FIELDS = ("difficult", "crowd", "area")  # A record has them, and a sample does not.


@dataclass(frozen=True)
class Record:
    """An image's annotations, difficult and crowd boxes included."""

    file: str | None  # None for a generated image.
    id: int | str
    size: Size  # Height and width.
    bbox: Array  # (R, 4) float32: y_min, x_min, y_max, x_max.
    label: Array  # (R,) int32.
    difficult: Array  # (R,) bool.
    crowd: Array  # (R,) bool.
    area: Array  # (R,) float32: as annotated, or else the box's.
    fields: Mapping[str, Column] = field(default_factory=dict)  # Any others, such as outlines.

    @classmethod
    def of(cls, file: str | None, id: int | str, size: Size, instances: Instances) -> Self:
        """Makes a record. By default no object is flagged, and each has the area of its box."""
        fields, bbox = dict(instances.fields), instances.bbox
        difficult, crowd = (
            fields.pop(name) if name in fields else np.zeros(len(bbox), bool)
            for name in ("difficult", "crowd")
        )
        area = fields.pop("area") if "area" in fields else box_areas(bbox)
        return cls(file, id, size, bbox, instances.label, difficult, crowd, area, fields)

    @classmethod
    def of_plain_boxes(cls, id: int, size: Size, bbox: Array, label: Array) -> Self:
        return cls.of(None, id, size, Instances(bbox, label))

    @property
    def instances(self) -> Instances:
        scoring = {name: getattr(self, name) for name in SCORING_FIELDS}
        return Instances(self.bbox, self.label, **scoring, **self.fields)

    @property
    def is_scored(self) -> Array:
        """Marks the objects that are neither difficult nor crowds."""
        return ~(self.difficult | self.crowd)

    @property
    def name(self) -> str:
        return self.file or f"image {self.id}"

    def with_instances(self, instances: Instances) -> Self:
        return self.of(self.file, self.id, self.size, instances)


@dataclass(frozen=True)
class Sample:
    """An image with what a model should learn from it. Augmentations change it in a `Scene`."""

    image: Array  # (H, W, 3) uint8 RGB.
    instances: Instances = field(default_factory=Instances.empty)
    class_mask: Array | None = None  # (H, W) int16: 0 for the background, a label plus 1, or VOID.
    image_labels: Array | None = None  # (C,) float32: from 0 to 1 for each class.

    @classmethod
    def of(cls, image: Array, bbox: Array, label: Array, class_mask: Array | None = None) -> Self:
        return cls(image, Instances(bbox, label), class_mask)

    @property
    def size(self) -> Size:
        return self.image.shape[0], self.image.shape[1]


def _nothing_found() -> Instances:
    return Instances.empty(score=np.zeros(0, np.float32))


@dataclass(frozen=True)
class Prediction:
    """What a model found in an image. Its parts are those of a `Sample`."""

    instances: Instances = field(default_factory=_nothing_found)  # With the field `score`.
    class_mask: Array | None = None
    image_labels: Array | None = None  # (C,) float32: each class's probability, or NaN.

    @classmethod
    def of(cls, bbox: Array, label: Array, score: Array, class_mask: Array | None = None) -> Self:
        return cls(Instances(bbox, label, score=score), class_mask)

    def above(self, threshold: Threshold) -> Self:
        """Drops the objects under `threshold`, and sets the image's classes under it to NaN."""
        labels = self.image_labels
        if labels is not None:
            labels = np.where(labels >= threshold.value, labels, np.float32(np.nan))
        sure = self.instances[self.instances.score >= threshold.of(self.instances.label)]
        return replace(self, instances=sure, image_labels=labels)

    def labels_and_scores(self) -> tuple[Array, Array]:
        """Returns the image's classes, likeliest first, or else its objects', with the scores."""
        if (scores := self.image_labels) is None:
            return self.instances.label, self.instances.score
        order = np.argsort(-scores, kind="stable").astype(np.int32)
        order = order[~np.isnan(scores[order])]
        return order, scores[order]


def as_chainercv(predictions: Sequence[Prediction]) -> tuple[list[Array], list[Array], list[Array]]:
    """Returns what ChainerCV's `predict` does: the boxes, labels and scores of each image."""
    answers = [found.labels_and_scores() for found in predictions]
    bboxes = [found.instances.bbox for found in predictions]
    return bboxes, [label for label, _ in answers], [score for _, score in answers]
