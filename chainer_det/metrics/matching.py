"""Pairs detections with true boxes, for all images at once, without a matrix of overlaps."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from chainer_det.kernels.cpu.jit import inline, kernel
from chainer_det.structures.boxes import Array
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Record

NO_BOX = -1


class Boxes(NamedTuple):
    """The boxes of a whole dataset, image after image."""

    bbox: Array  # (N, 4) float64.
    label: Array
    image: Array

    @classmethod
    def of(cls, images: Sequence[Record] | Sequence[Instances]) -> Self:
        return cls(
            np.concatenate([image.bbox for image in images], dtype=np.float64),
            np.concatenate([image.label for image in images]).astype(np.int64),
            np.repeat(np.arange(len(images)), [len(image.bbox) for image in images]),
        )

    @property
    def group(self) -> Array:
        """Returns a number for each pair of an image and a class."""
        return self.image * (self.label.max(initial=0) + 1) + self.label

    def only(self, keep: Array) -> "Boxes":
        return Boxes(*(column[keep] for column in self))


class Nearest(NamedTuple):
    """For each detection, the first of the boxes that it overlaps most, or NO_BOX and 0."""

    box: Array
    iou: Array


def nearest(found: Boxes, true: Boxes, among: Array) -> tuple[Nearest, Nearest]:
    """Searches the true boxes that `among` marks: those of the same class, then the others."""
    box, iou = np.full((2, len(found.bbox)), NO_BOX), np.zeros((2, len(found.bbox)))
    _nearest(found[:2], true[:2], candidates(found, true), among, box, iou)
    return Nearest(box[0], iou[0]), Nearest(box[1], iou[1])


def match(
    found: Boxes,
    true: Boxes,
    order: Array,
    thresholds: Sequence[float] | Array,
    ignored: Array,
    reusable: Array,
    crowd: Array,
    near: tuple[Array, Array, Array] | None = None,
) -> Array:
    """Matches as COCO does. Returns each detection's box or NO_BOX, in a row for each threshold.

    The detections in `order` each take the free box of their class that they overlap most, and an
    `ignored` one only if no other will do. A `reusable` box stays free. The overlap with a `crowd`
    is the share of the detection that lies in it. `near` saves finding the `candidates` again.
    """
    limits = np.array(thresholds, np.float64)
    matches = np.full((len(limits), len(found.bbox)), NO_BOX, np.int32)
    taken = np.zeros((len(limits), len(true.bbox)), bool)
    flags, near = (ignored, reusable, crowd), near or candidates(found, true)
    _match(found[:2], true[:2], near, order, limits, flags, taken, matches)
    return matches


def candidates(found: Boxes, true: Boxes) -> tuple[Array, Array, Array]:
    """Sorts the true boxes from left to right, and gives the range that each detection can meet."""
    # NumPy orders complex numbers by their real part first, which keeps the images apart.
    lefts, rights = (true.image + 1j * true.bbox[:, side] for side in (1, 3))
    order = np.argsort(lefts)
    reach = np.maximum.accumulate(rights[order])
    starts = np.searchsorted(reach, found.image + 1j * found.bbox[:, 1], "right")
    return order, starts, np.searchsorted(lefts[order], found.image + 1j * found.bbox[:, 3])


@inline
def _overlap(a: Array, i: int, b: Array, j: int, is_crowd: bool) -> float:
    height = min(a[i, 2], b[j, 2]) - max(a[i, 0], b[j, 0])
    width = min(a[i, 3], b[j, 3]) - max(a[i, 1], b[j, 1])
    if not (height > 0 and width > 0):
        return 0.0
    common, area = height * width, (a[i, 2] - a[i, 0]) * (a[i, 3] - a[i, 1])
    other = (b[j, 2] - b[j, 0]) * (b[j, 3] - b[j, 1])
    return common / (area if is_crowd else area + other - common)


Arrays = tuple[Array, ...]


@kernel
def _nearest(
    found: Arrays, true: Arrays, candidates: Arrays, among: Array, box: Array, best: Array
) -> None:
    (bbox, label), (true_bbox, true_label), (boxes, starts, stops) = found, true, candidates
    for i in range(len(bbox)):
        for position in range(starts[i], stops[i]):
            j = boxes[position]
            row, iou = int(label[i] != true_label[j]), _overlap(bbox, i, true_bbox, j, False)
            if among[j] and (iou > best[row, i] or (iou == best[row, i] and j < box[row, i])):
                box[row, i], best[row, i] = j, iou


@kernel
def _match(
    found: Arrays,
    true: Arrays,
    candidates: Arrays,
    order: Array,
    limits: Array,
    flags: Arrays,
    taken: Array,
    matches: Array,
) -> None:
    (bbox, label), (true_bbox, true_label), (boxes, starts, stops) = found, true, candidates
    ignored, reusable, crowd = flags
    best = np.empty(len(limits))
    for i in order:
        for position in range(starts[i], stops[i]):
            j = boxes[position]
            if label[i] != true_label[j]:
                continue
            iou = _overlap(bbox, i, true_bbox, j, crowd[j])
            for row in range(len(limits)):
                if iou < limits[row] or taken[row, j]:
                    continue
                k = matches[row, i]
                # Of equal boxes the last wins, as in pycocotools.
                is_nearer = iou > best[row] or (iou == best[row] and j > k)
                if k == NO_BOX or (is_nearer if ignored[j] == ignored[k] else ignored[k]):
                    matches[row, i], best[row] = j, iou
        for row in range(len(limits)):
            k = matches[row, i]
            if k != NO_BOX and not reusable[k]:
                taken[row, k] = True
