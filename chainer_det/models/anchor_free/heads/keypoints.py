"""The head for keypoints. A code has each point's place in the box, and whether it is there."""

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainer_det.models.anchor_free.heads.base import (
    Features,
    ShapeHead,
    ShapeTargets,
    centres_and_extents,
    cross_entropy,
)
from chainer_det.models.decoding import sigmoid
from chainer_det.onnx import boxes
from chainer_det.onnx.graph import Graph, Value
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.instances import Instances
from chainer_det.structures.keypoints import Keypoints
from chainer_det.tasks.keypoints import KeypointTask

_PLACE_WEIGHT = 4


class KeypointHead(ShapeHead):
    """A place counts from the box's centre, in its height and width."""

    task: KeypointTask

    def __init__(self, task: KeypointTask, features: Features) -> None:
        super().__init__(task, features, 3 * len(task.names))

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
        return _PLACE_WEIGHT * misplaced + F.mean(cross_entropy(logits, is_labelled), axis=(2, 3))

    def decode(
        self, bbox: Array, codes: Array, size: Size, zoom: Array, *shared: Array
    ) -> Keypoints:
        names, (centre, extent) = self.task.names, centres_and_extents(bbox)
        codes = codes.reshape(-1, len(names), 3)
        points = (centre[:, None] + codes[..., :2] * extent[:, None]).clip(0, np.array(size, "f"))
        return Keypoints(points, sigmoid(codes[..., 2]), names, self.task.mirrored)

    def decode_in_onnx(
        self, g: Graph, bbox: Value, codes: Value, size: Value, zoom: Value, *shared: Value
    ) -> Value:
        codes, bbox = codes.reshape(-1, len(self.task.names), 3), bbox.expand(1)
        points = bbox.last(0, 2) + (codes.last(0, 2) + 0.5) * boxes.extent(bbox)
        return g.Concat(g.Min(g.Max(points, 0.0), size), g.Sigmoid(codes.last(2, 3)), axis=-1)
