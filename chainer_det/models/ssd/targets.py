"""Computes what SSD should predict for an image. It runs in the loader's workers."""

from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np
from chainercv.links.model import ssd

from chainer_det.data.augment.scene import Scene
from chainer_det.kernels.cpu.boxes import match_one_to_one_first
from chainer_det.models import decoding
from chainer_det.models.inputs import fit_inside
from chainer_det.models.ssd.anchors import default_boxes, levels_of, offset_scale
from chainer_det.models.ssd.network import SSDPrediction, frame_of
from chainer_det.structures.boxes import Array, Size, paired_ious
from chainer_det.structures.samples import Sample

Matching = Literal["iou", "adaptive"]
Example = tuple[Array, ...]  # The image, and each anchor's offsets and label.

_N_CELLS = 9  # Adaptive matching looks at this many cells of each map.
_INTERPOLATIONS = (
    cv2.INTER_LINEAR,
    cv2.INTER_AREA,
    cv2.INTER_NEAREST,
    cv2.INTER_CUBIC,
    cv2.INTER_LANCZOS4,
)


class SSDEncoder:
    """Turns a scene into uint8 pixels, and each anchor's offsets and label. 0 is the background."""

    def __init__(
        self,
        model: ssd.SSD,
        iou_thresh: float,
        random_interpolation: bool,
        matching: Matching = "iou",
    ) -> None:
        self.frame, self.anchors = frame_of(model), default_boxes(model)
        self._keep_aspect = isinstance(model, SSDPrediction) and model.keep_aspect
        self.iou_thresh, self._unit = iou_thresh, offset_scale(model)
        self._interpolations = _INTERPOLATIONS if random_interpolation else _INTERPOLATIONS[:1]
        self.matching = matching
        self._levels = [(h * w, len(shapes)) for (h, w), _, shapes in levels_of(model)]

    def input_size(self, size: Size) -> Size:
        return fit_inside(size, self.frame) if self._keep_aspect else self.frame

    def __call__(self, scene: Scene, rng: np.random.Generator) -> Example:
        sample = self.render(scene, rng)
        return sample.image, *self.encode(sample.instances.bbox, sample.instances.label)

    def render(self, scene: Scene, rng: np.random.Generator) -> Sample:
        interpolation = self._interpolations[rng.integers(len(self._interpolations))]
        return scene.render(self.input_size(scene.size), interpolation)

    def encode(self, bbox: Array, label: Array) -> tuple[Array, Array]:
        if self.matching == "adaptive":
            matches = match_adaptively(self.anchors, self._levels, bbox)
        else:
            matches = match_one_to_one_first(self.anchors, bbox, self.iou_thresh)
        positive = np.flatnonzero(matches >= 0)
        offsets, labels = np.zeros(self.anchors.shape, np.float32), np.zeros(len(matches), np.int32)
        offsets[positive] = (
            decoding.encode(self.anchors[positive], bbox[matches[positive]]) / self._unit
        )
        labels[positive] = label[matches[positive]] + 1
        return offsets, labels


def match_adaptively(anchors: Array, levels: Sequence[tuple[int, int]], bbox: Array) -> Array:
    """Return the index of each anchor's box, or -1, as ATSS matches (Zhang et al., 2020).

    `levels` gives each map's number of cells, and its number of anchors in a cell.

    A box's candidates are the anchors of the nearest cells on every map. Those centred in the box
    match if their IoU is a standard deviation above the mean. Every box also gets its best anchor.
    """
    matches = np.full(len(anchors), -1)
    if not len(bbox):
        return matches
    centres, targets = (anchors[:, :2] + anchors[:, 2:]) / 2, (bbox[:, :2] + bbox[:, 2:]) / 2
    parts, start = [], 0
    for n_cells, per_cell in levels:
        firsts = start + per_cell * np.arange(n_cells)
        distances = sum((targets[:, [axis]] - centres[firsts, axis]) ** 2 for axis in (0, 1))
        nearest = np.argpartition(distances, min(_N_CELLS, n_cells) - 1, axis=1)[:, :_N_CELLS]
        parts.append((firsts[nearest, None] + np.arange(per_cell)).reshape(len(bbox), -1))
        start += n_cells * per_cell
    candidates, boxes = np.hstack(parts), bbox[:, None]
    ious, points = paired_ious(anchors[candidates], boxes), centres[candidates]
    inside = ((points > boxes[..., :2]) & (points < boxes[..., 2:])).all(axis=2)
    box, place = np.nonzero(inside & (ious >= (ious.mean(axis=1) + ious.std(axis=1))[:, None]))
    # Of several boxes that want an anchor, the one that overlaps it most is written last.
    order = np.argsort(ious[box, place], kind="stable")
    matches[candidates[box, place][order]] = box[order]
    own = match_one_to_one_first(anchors, bbox, np.inf)
    return np.where(own >= 0, own, matches)
