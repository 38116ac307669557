"""The head for keypoints.

A code has each point's rough place in the box, and whether it is there. The network also draws a
heatmap for each point over the whole image. That brings the exact place, which one cell learns only
from many more images, while the code tells the object's own point from a neighbour's.
"""

from collections.abc import Sequence

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import Variable
from chainer.backend import get_array_module

from chainer_det.kernels.cpu.roi_functions import RoIAlign
from chainer_det.models.anchor_free.heads.base import (
    Features,
    ShapeHead,
    ShapeTargets,
    centres_and_extents,
    cross_entropy,
)
from chainer_det.models.anchor_free.layers import ConvNorm
from chainer_det.models.decoding import sigmoid
from chainer_det.onnx import boxes
from chainer_det.onnx.graph import Graph, Value
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.instances import Instances
from chainer_det.structures.keypoints import Keypoints
from chainer_det.tasks.keypoints import KeypointTask

_PLACE_WEIGHT = 4
_CHANNELS = 64
# A heatmap is read on a grid of this many rows and columns, which reaches a little beyond the box.
_SIDE, _REACH = 24, 0.6
_STEP = 2 * _REACH / _SIDE
_PLACES = ((np.arange(_SIDE) + 0.5) * _STEP - _REACH).astype(np.float32)
_GRID = np.stack(np.meshgrid(_PLACES, _PLACES, indexing="ij"), axis=2).reshape(-1, 2)
_SPREAD = 0.25  # How far off a code's place usually is.
_SHARPNESS = 3.0  # The mean of a sharper heatmap stays at one of its peaks.


class KeypointHead(ShapeHead):
    """A place counts from the box's centre, in its height and width."""

    task: KeypointTask

    def __init__(self, task: KeypointTask, features: Features) -> None:
        super().__init__(task, features, 3 * len(task.names))
        self._stride, init = features.stride / 2, chainer.initializers.Normal(0.01)
        with self.init_scope():
            self.first = ConvNorm(features.channels, _CHANNELS, 3)
            self.second = ConvNorm(_CHANNELS, _CHANNELS, 3)
            self.heatmaps = L.Deconvolution2D(_CHANNELS, len(task.names), 2, 2, initialW=init)

    def forward(self, levels: Sequence[Variable], finest: Variable) -> list[Variable]:
        heatmaps = self.heatmaps(self.second(self.first(levels[0], True), True))
        return [*super().forward(levels, finest), heatmaps]

    def _on_grid(self, heatmaps: Variable | Array, bbox: Array, image: Array) -> Variable:
        """Returns (N, K, cells) logits. Chainer's RoIAlign counts from the centres of pixels."""
        centre, extent = centres_and_extents(bbox)
        corners = (centre - _REACH * extent, centre + _REACH * extent)
        rois = get_array_module(bbox).concatenate(corners, axis=1) - self._stride / 2
        pooled = RoIAlign(_SIDE, 1 / self._stride, 1)(heatmaps, rois, image)
        return pooled.reshape(len(bbox), len(self.task.names), _SIDE**2)

    def wanted(self, objects: Instances, size: Size) -> Array:
        true = objects.fields["keypoints"].named(self.task.names)
        centre, extent = centres_and_extents(objects.bbox)
        is_labelled = true.visibility[..., None] > 0
        places = np.where(is_labelled, (true.points - centre[:, None]) / extent[:, None], 0)
        return np.concatenate([places, is_labelled], axis=2).reshape(-1, 3 * len(true.names))

    def errors(self, codes: Variable, targets: ShapeTargets, *shared: Variable) -> Variable:
        places, logits = F.split_axis(codes.reshape(*codes.shape[:2], -1, 3), [2], axis=3)
        wanted = targets.wanted.reshape(len(codes), 1, -1, 3)
        is_labelled = wanted[..., 2:]
        shares = is_labelled / is_labelled.sum(axis=2, keepdims=True).clip(1, None)
        misplaced = F.sum(F.absolute(places - wanted[..., :2]) * shares, axis=(2, 3))
        # A point is shared among the four nearest cells of the grid.
        near = (1 - abs(wanted[:, 0, :, :2, None] - self.device.send(_PLACES)) / _STEP).clip(
            0, None
        )
        peaks = (near[:, :, 0, :, None] * near[:, :, 1, None]).reshape(len(codes), -1, _SIDE**2)
        logs = F.log_softmax(self._on_grid(shared[0], targets.bbox, targets.image), axis=2)
        missed = -F.sum(logs * (peaks * shares[:, 0]), axis=(1, 2))
        presence = F.mean(cross_entropy(logits, is_labelled), axis=(2, 3))
        return _PLACE_WEIGHT * misplaced + presence + missed[:, None]

    def decode(
        self, bbox: Array, codes: Array, size: Size, zoom: Array, *shared: Array
    ) -> Keypoints:
        names, (centre, extent) = self.task.names, centres_and_extents(bbox)
        codes = codes.reshape(-1, len(names), 3)
        seen = (bbox * np.tile(zoom, 2)).astype(np.float32)
        logits = self._on_grid(shared[0][None], seen, np.zeros(len(bbox), np.int32)).array
        rough = codes[..., :2].clip(-_REACH, _REACH)
        # This is the logarithm of a Gaussian around `rough`, up to a constant.
        logits += (rough @ _GRID.T - (_GRID**2).sum(axis=1) / 2) / _SPREAD**2
        places = F.softmax(logits * _SHARPNESS, axis=2).array @ _GRID
        places += codes[..., :2] - rough  # Only the code can reach a point beyond the grid.
        points = (centre[:, None] + places * extent[:, None]).clip(0, np.array(size, "f"))
        return Keypoints(points, sigmoid(codes[..., 2]), names, self.task.mirrored)

    def decode_in_onnx(
        self, g: Graph, bbox: Value, codes: Value, size: Value, zoom: Value, *shared: Value
    ) -> Value:
        n_points = len(self.task.names)
        # A spare row, since a product of no rows fails.
        bbox = g.Concat(bbox, [[0.0] * 4], axis=0)
        codes = g.Concat(codes, [[0.0] * 3 * n_points], axis=0).reshape(-1, n_points, 3)
        extent = boxes.extent(bbox)
        centre = bbox.last(0, 2) + extent * 0.5
        corners = ((centre + extent * reach) * zoom for reach in (-_REACH, _REACH))
        rois = g.Gather(g.Concat(*corners, axis=1), [1, 0, 3, 2], axis=1)
        images = g.Expand([0], g.Shape(rois, end=1))
        grid = {"output_height": _SIDE, "output_width": _SIDE, "sampling_ratio": 1}
        logits = g.RoiAlign(shared[0], rois, images, spatial_scale=1 / self._stride, **grid)
        rough = g.Clip(codes.last(0, 2), -_REACH, _REACH)
        nearness = (g.MatMul(rough, _GRID.T) - (_GRID**2).sum(axis=1) / 2) / _SPREAD**2
        odds = g.Softmax((logits.reshape(-1, n_points, _SIDE**2) + nearness) * _SHARPNESS, axis=2)
        places = g.MatMul(odds, _GRID) + codes.last(0, 2) - rough
        points = g.Min(g.Max(centre.expand(1) + places * extent.expand(1), 0.0), size)
        return g.Slice(g.Concat(points, g.Sigmoid(codes.last(2, 3)), axis=-1), [0], [-1], [0])
