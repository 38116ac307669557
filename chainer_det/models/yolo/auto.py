"""Fits YOLO's `auto` settings to a dataset."""

import math
from dataclasses import replace

import cv2
import numpy as np

from chainer_det.models import advice
from chainer_det.models.auto import (
    AUTO,
    MIN_VISIBLE_SIDE,
    SMALL_BOX_SIDE,
    Settings,
    TrainingBoxes,
    choose,
    small_side,
    to_stride,
)
from chainer_det.models.yolo.network import V2_ANCHORS, V3_ANCHORS
from chainer_det.structures.boxes import Array

INPUT_SIDES = (320, 608)  # The input has as many pixels as a square with a side in this range.
_DEFAULT_SIDE = 416
_MAX_CLUSTERED = 20_000


def fit_auto(settings: Settings, boxes: TrainingBoxes, earlier: Settings) -> None:
    sizes, extents = boxes.image_sizes, boxes.extents
    # A frame of area 1 that nearly all images fill along their longer side.
    shape = np.quantile(sizes / sizes.max(axis=1, keepdims=True), 0.9, axis=0)
    shape /= math.sqrt(shape.prod())
    zoom = (shape / sizes).min(axis=1, keepdims=True)
    side = np.clip(SMALL_BOX_SIDE / boxes.small_side(extents * zoom), *INPUT_SIDES)
    side = min(side, 2 / np.median(zoom))  # Enlarging more than twice would show nothing new.
    choose(settings, "insize", [to_stride(side * k) for k in shape])
    if settings.get("anchors") == AUTO:
        zoom = np.divide(settings.get("insize", _DEFAULT_SIDE), sizes).min(axis=1, keepdims=True)
        usual = V2_ANCHORS if settings["type"] == "YOLOv2" else V3_ANCHORS
        n_anchors = len(earlier.get("anchors", usual))  # Each has its own rows in the head.
        settings["anchors"] = cluster_anchors(extents * zoom, n_anchors)


def cluster_anchors(extents: Array, n_anchors: int) -> list[list[int]]:
    """Run k-means on the logarithms of heights and widths. The smallest anchor comes first."""
    if len(extents) > _MAX_CLUSTERED:  # Even steps keep every range of sizes in its proportion.
        by_size = extents[np.argsort(extents.prod(axis=1), kind="stable")]
        extents = by_size[np.linspace(0, len(extents) - 1, _MAX_CLUSTERED).astype(int)]
    # Augmentation varies the sizes. This also gives as many points as clusters.
    jitter = np.linspace(-0.2, 0.2, n_anchors)[:, None, None]
    points = (np.log(extents) + jitter).reshape(-1, 2).astype(np.float32)
    points = points[np.argsort(points.sum(axis=1), kind="stable")]
    by_area = (np.arange(len(points)) * n_anchors // len(points)).astype(np.int32)[:, None]
    criteria = (cv2.TERM_CRITERIA_MAX_ITER, 100, 0)
    centres = cv2.kmeans(points, n_anchors, by_area, criteria, 1, cv2.KMEANS_USE_INITIAL_LABELS)[2]
    return sorted(np.rint(np.exp(centres)).clip(1).astype(int).tolist(), key=math.prod)


def n_epochs(settings: Settings, n_images: int) -> int:
    return max(round(240 / math.sqrt(n_images)), 12)


def largest_input_side(settings: Settings) -> float:
    insize = settings.get("insize", _DEFAULT_SIDE)
    return INPUT_SIDES[1] if insize == AUTO else math.sqrt(np.broadcast_to(insize, 2).prod())


def advise(settings: Settings, boxes: advice.BoxesAtInput) -> str | None:
    visible = small_side(boxes.extents) >= MIN_VISIBLE_SIDE
    if boxes.misfit and visible and "anchors" in boxes.adjustable:
        return "The anchors do not suit the boxes: set model.anchors=auto."
    return advice.advise("insize", settings, replace(boxes, misfit=None))
