"""The head for rotated boxes, whose code has no jump as a box turns.

| Values | Are |
|---|---|
| 0, 1 | The shift from the upright box's centre, in its mean side |
| 2 | The logarithm of the mean side, over that of the upright box |
| 3, 4 | The logarithm of length over width, times the cosine and the sine of twice the angle |
| 5, 6 | The cosine and the sine of four times the angle, which a square has too |
"""

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainer_det.models.anchor_free.heads.base import (
    Features,
    ShapeHead,
    ShapeTargets,
    centres_and_extents,
)
from chainer_det.models.decoding import NEIGHBOURS_IOU, without_rotated_repeats
from chainer_det.models.detector_model import SelectionSettings
from chainer_det.onnx import boxes
from chainer_det.onnx.graph import Graph, Value
from chainer_det.structures.boxes import MAX_LOG_SCALE, Array, Size, box_areas
from chainer_det.structures.corners import Corners
from chainer_det.structures.instances import Instances
from chainer_det.tasks.rotated_boxes import RotatedBoxes

_WEIGHTS = np.array([1, 1, 2, 1, 1, 0.3, 0.3], np.float32)
_TRUST_IN_LENGTH = 2.0  # The longer a box, the more its values 3 and 4 decide its angle.
# Each corner's place along the box and across it, clockwise.
_ALONG, _ACROSS = np.array([[-0.5, 0.5, 0.5, -0.5], [-0.5, -0.5, 0.5, 0.5]], np.float32)


class RotatedBoxHead(ShapeHead):
    """Points and directions are complex numbers here: x + iy."""

    def __init__(self, features: Features) -> None:
        super().__init__(RotatedBoxes(), features, len(_WEIGHTS))

    def wanted(self, objects: Instances, size: Size) -> Array:
        """Any four corners stand for the rectangle of their area, along their longer sides."""
        points, unit = objects.fields["corners"].points, np.sqrt(box_areas(objects.bbox))
        a, b, c, d = (points @ (1j, 1)).T
        first, second = (b - a + c - d) / 2, (d - a + c - b) / 2
        along = np.where(abs(first) >= abs(second), first, second)
        length, angle = abs(along).clip(0.5), np.angle(along)
        width = (abs((first.conj() * second).imag) / length).clip(0.5)
        shift = (points.mean(axis=1) - centres_and_extents(objects.bbox)[0]) / unit[:, None]
        twice, four_times = np.log(length / width) * np.exp(2j * angle), np.exp(4j * angle)
        side = np.log(np.sqrt(length * width) / unit)
        turns = (twice.real, twice.imag, four_times.real, four_times.imag)
        return np.column_stack([shift, side, *turns])

    def errors(self, codes: Variable, targets: ShapeTargets, *shared: Variable) -> Variable:
        gaps = F.absolute(codes - targets.wanted[:, None])
        return F.sum(gaps * self.device.send(_WEIGHTS), axis=2)

    def decode(self, bbox: Array, codes: Array, size: Size, zoom: Array, *shared: Array) -> Corners:
        codes, unit = codes.clip(-MAX_LOG_SCALE, MAX_LOG_SCALE), np.sqrt(box_areas(bbox))[:, None]
        centre = (centres_and_extents(bbox)[0] + codes[:, :2] * unit) @ [[1j], [1]]
        twice, four_times = (codes[:, [i]] + 1j * codes[:, [i + 1]] for i in (3, 5))
        # This is the direction of either pair of sides, so `stretch` may be below 1.
        direction = np.exp(0.25j * np.angle(four_times + _TRUST_IN_LENGTH * twice**2))
        stretch, side = np.exp((twice / direction**2).real / 2), unit * np.exp(codes[:, [2]])
        points = centre + side * direction * (_ALONG * stretch + 1j * _ACROSS / stretch)
        return Corners(np.stack([points.imag, points.real], axis=2).astype(np.float32))

    def loosened(self, settings: SelectionSettings) -> SelectionSettings:
        thresh, limit = max(settings.nms_thresh, NEIGHBOURS_IOU), settings.max_detections
        return settings._replace(nms_thresh=thresh, max_detections=limit and 2 * limit)

    def distinct(self, found: Instances, settings: SelectionSettings) -> Instances:
        return without_rotated_repeats(found, settings.nms_thresh).best(settings.max_detections)

    def distinct_in_onnx(
        self, g: Graph, found: list[Value], settings: SelectionSettings
    ) -> list[Value]:
        keep = boxes.without_rotated_repeats(g, found, settings.nms_thresh)
        return [column[keep.last(0, settings.max_detections or 1 << 30)] for column in found]

    def decode_in_onnx(
        self, g: Graph, bbox: Value, codes: Value, size: Value, zoom: Value, *shared: Value
    ) -> Value:
        codes, extent = g.Clip(codes, -MAX_LOG_SCALE, MAX_LOG_SCALE), boxes.extent(bbox)
        unit = g.Sqrt(extent.last(0, 1) * extent.last(1, 2))
        centre = bbox.last(0, 2) + extent * 0.5 + codes.last(0, 2) * unit
        log_side, cos2, sin2, cos4, sin4 = (codes.last(i, i + 1) for i in range(2, 7))
        x = cos4 + (cos2 * cos2 - sin2 * sin2) * _TRUST_IN_LENGTH
        y = sin4 + cos2 * sin2 * (2 * _TRUST_IN_LENGTH)
        # ONNX has no atan2.
        turn = g.Acos(g.Clip(x / g.Max(g.Sqrt(x * x + y * y), 1e-12), -1.0, 1.0))
        angle = g.Where(g.Less(y, 0.0), g.Neg(turn), turn) * 0.25
        stretch = g.Exp((cos2 * g.Cos(angle * 2.0) + sin2 * g.Sin(angle * 2.0)) * 0.5)
        side, cos, sin = unit * g.Exp(log_side), g.Cos(angle), g.Sin(angle)
        along, across = side * stretch * _ALONG, side / stretch * _ACROSS
        offsets = (along * sin + across * cos, along * cos - across * sin)
        return centre.expand(1) + g.Concat(*(own.expand(2) for own in offsets), axis=2)
