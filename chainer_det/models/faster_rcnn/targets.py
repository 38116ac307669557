"""Samples the anchors and proposals that Faster R-CNN trains on, and computes their targets."""

from typing import NamedTuple

import numpy as np

from chainer_det.data.augment.scene import Scene
from chainer_det.kernels.cpu.boxes import best_overlaps
from chainer_det.models import decoding
from chainer_det.models.inputs import fit_short_side
from chainer_det.structures.boxes import Array, Size

Example = tuple[Array, Array, Array, float, int]


class Selection(NamedTuple):
    """Holds the chosen anchors or proposals, with the positives first."""

    chosen: Array
    label: Array  # 0 is background.
    offsets: Array  # They are 0 for the background.


class FasterRCNNEncoder:
    """Turns a scene into uint8 pixels, boxes, labels, its scale, and a seed for its sampling."""

    def __init__(self, min_size: int, max_size: int) -> None:
        self.min_size, self.max_size = min_size, max_size

    def input_size(self, size: Size) -> Size:
        return fit_short_side(size, self.min_size, self.max_size)[0]

    def __call__(self, scene: Scene, rng: np.random.Generator) -> Example:
        size, scale = fit_short_side(scene.size, self.min_size, self.max_size)
        sample = scene.render(size)
        return (
            sample.image,
            sample.instances.bbox,
            sample.instances.label,
            scale,
            int(rng.integers(1 << 62)),
        )


def sample_anchors(
    anchors: Array,
    inside: Array,
    bbox: Array,
    n_sample: int,
    positive_share: float,
    rng: np.random.Generator,
) -> Selection:
    """Sample anchors.

    One is positive from an IoU of 0.7 or as a box's best anchor, and negative below an IoU of 0.3.

    Only anchors that are `inside` the image take part, or all of them if none is.
    """
    usable = np.flatnonzero(inside) if inside.any() else np.arange(len(anchors))
    best_box, iou, is_best = best_overlaps(anchors[usable], bbox)
    positive = is_best | (iou >= 0.7)
    sample = _sample(
        anchors[usable], bbox, np.zeros(len(bbox), np.int32), best_box, positive,
        ~positive & (iou < 0.3), n_sample, positive_share, rng,
    )  # fmt: skip
    return sample._replace(chosen=usable[sample.chosen])


def sample_proposals(
    rois: Array, bbox: Array, label: Array, n_sample: int, rng: np.random.Generator
) -> Selection:
    """Sample proposals. Those with an IoU of 0.5 are positive, and fill at most a quarter."""
    best_box, iou, _ = best_overlaps(rois, bbox)
    return _sample(rois, bbox, label, best_box, iou >= 0.5, iou < 0.5, n_sample, 0.25, rng)


def _sample(
    candidates: Array,
    bbox: Array,
    label: Array,
    best_box: Array,
    positive: Array,
    negative: Array,
    n_sample: int,
    positive_share: float,
    rng: np.random.Generator,
) -> Selection:
    def draw(mask: Array, most: int) -> Array:
        index = np.flatnonzero(mask)
        return index if len(index) <= most else rng.choice(index, most, replace=False)

    positives = draw(positive, int(n_sample * positive_share))
    index = np.concatenate([positives, draw(negative, n_sample - len(positives))])
    labels, offsets = np.zeros(len(index), np.int32), np.zeros((len(index), 4), np.float32)
    labels[: len(positives)] = label[best_box[positives]] + 1
    offsets[: len(positives)] = decoding.encode(candidates[positives], bbox[best_box[positives]])
    return Selection(index, labels, offsets)
