"""A second stage, which looks at the features in and around a box and corrects its four sides.

A cell sees the far edges of a large object only vaguely, so this is what makes boxes tight.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainer_det.kernels.cpu.roi_functions import RoIAlign
from chainer_det.models.anchor_free.assignment import Assignment
from chainer_det.models.anchor_free.bins import Bins
from chainer_det.models.anchor_free.layers import ConvNorm, output_layer
from chainer_det.onnx import boxes
from chainer_det.onnx.graph import Graph, Value
from chainer_det.onnx.tracing import trace
from chainer_det.structures.boxes import Array

SHIFTS = Bins(-0.5, 0.5, 13)  # Of a side, in the box's own height or width.
N_LEARNED = 96  # Boxes of each image. A fixed number lets a step be replayed.
_GRID = 7
_MARGIN = np.array([-0.2, -0.2, 0.2, 0.2], np.float32)  # Of the grid, around the box.
_NOISE, _MAX_NOISE = 0.15, 0.4


class Corrections(NamedTuple):
    """What the refiner learns. Each array has `N_LEARNED` rows for each image."""

    start: Array  # (R, 4): the box to correct.
    bbox: Array  # (R, 4): the true one.
    weight: Array  # (R,)
    shifts: Array  # (R, 4, bins)


class Refiner(chainer.Chain):
    """`channels` and `stride` are those of the map that it reads."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self._stride, width, hidden = stride, max(channels // 3, 1), channels * 4 // 3
        with self.init_scope():
            self.reduce = ConvNorm(channels, width, 1)
            self.first = ConvNorm(_GRID**2 * width, hidden, 1)
            self.second = ConvNorm(hidden, hidden, 1)
            self.shifts = output_layer(hidden, np.zeros(4 * len(SHIFTS), np.float32))

    def pool(self, reduced: Variable, bbox: Array) -> Variable:
        """Samples the output of `reduce`. Each of its images has equally many of the boxes."""
        xp = reduced.xp
        images = xp.arange(len(bbox), dtype=np.int32) // (len(bbox) // len(reduced))
        # Chainer's RoIAlign counts from the centres of pixels.
        rois = bbox + _sizes(bbox) * xp.asarray(_MARGIN) - self._stride / 2
        return RoIAlign(_GRID, 1 / self._stride, 1)(reduced, rois, images)

    def forward(self, pooled: Variable, bbox: Variable) -> tuple[Variable, Variable]:
        """Returns the corrected boxes, and the log probabilities of their sides' shifts."""
        shifts, logs = SHIFTS.read(self._logits(pooled)[0])
        size = bbox[:, 2:] - bbox[:, :2]
        return bbox + shifts * F.concat([size, size]), logs

    def in_onnx(self, g: Graph, reduced: Value, bbox: Value) -> Value:
        size = g.Tile(boxes.extent(bbox), [1, 2])
        rois = g.Gather(bbox + size * _MARGIN, [1, 0, 3, 2], axis=1)
        grid = {"output_height": _GRID, "output_width": _GRID, "sampling_ratio": 1}
        images = g.Expand([0], g.Shape(rois, end=1))
        pooled = g.RoiAlign(reduced, rois, images, spatial_scale=1 / self._stride, **grid)
        (logits,) = trace(g, self._logits, pooled, (1, len(self.reduce.conv.W), _GRID, _GRID))
        return bbox + SHIFTS.read_in_onnx(g, logits) * size

    def _logits(self, pooled: Variable) -> list[Variable]:
        # The boxes become the rows of one map, so that the layers are single matrix products.
        h = pooled.reshape(1, -1, 1, self.first.conv.W.shape[1]).transpose(0, 3, 1, 2)
        return [self.shifts(self.second(self.first(h, True), True)).transpose(0, 2, 3, 1)]


def corrections(
    assignments: Sequence[Assignment], predicted: Array, bboxes: Sequence[Array]
) -> Corrections:
    """Takes the boxes of the cells that learn one. Each sequence has an entry for each image."""
    start, bbox, weight = map(np.concatenate, zip(*map(_of_image, assignments, predicted, bboxes)))
    return Corrections(start, bbox, weight, SHIFTS.wanted((bbox - start) / _sizes(start), weight))


def _of_image(found: Assignment, predicted: Array, bbox: Array) -> tuple[Array, Array, Array]:
    # The boxes seed the draws, so it does not matter which rank has the image.
    rng, n = np.random.default_rng(zlib.crc32(bbox.tobytes())), len(found.cell)
    if not n:
        start = predicted[rng.integers(len(predicted), size=N_LEARNED)]
        return start, start, np.zeros(N_LEARNED, np.float32)
    rows = np.resize(rng.permutation(n), N_LEARNED)
    start, wanted = predicted[found.cell[rows]], bbox[found.box[rows]]
    # The first stage fits the training images better than any others, so half get larger errors.
    noise = rng.normal(0, _NOISE, start.shape).clip(-_MAX_NOISE, _MAX_NOISE)
    start[1::2] = (wanted + noise * _sizes(wanted))[1::2]
    weight = found.weight[rows] / np.bincount(rows)[rows] * max(n / N_LEARNED, 1)
    return start, wanted, weight.astype(np.float32)


def _sizes(bbox: Array) -> Array:
    """Returns each box's height and width twice, which is one for each side."""
    size = bbox[:, 2:] - bbox[:, :2]
    return chainer.backend.get_array_module(bbox).concatenate([size, size], axis=1)
