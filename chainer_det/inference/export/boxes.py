"""The ONNX counterparts of `models/boxes.py`."""

from typing import Any

import numpy as np

from chainer_det.inference.export.graph import Graph, Value
from chainer_det.models.boxes import MAX_LOG_SCALE

SCORE_THRESH = "score_thresh"  # The name of that constant.


def decode(g: Graph, anchors: Value, offsets: Value) -> Value:
    size = extent(anchors)
    centre = anchors.last(0, 2) + size * (offsets.last(0, 2) + 0.5)
    half = size * g.Exp(g.Min(offsets.last(2, 4), MAX_LOG_SCALE)) * 0.5
    return g.Concat(centre - half, centre + half, axis=-1)


def extent(bbox: Value) -> Value:
    return bbox.last(2, 4) - bbox.last(0, 2)


def twice(g: Graph, size: Value) -> Value:
    """A height and width, for both corners of a box."""
    return g.Tile(size, [2]).astype(np.float32)


def clip(g: Graph, bbox: Value, size: Value) -> Value:
    return g.Min(g.Max(bbox, 0.0), twice(g, size))


def shortest_side(g: Graph, bbox: Value) -> Value:
    return g.ReduceMin(extent(bbox), axes=[-1], keepdims=0)


def suppress(g: Graph, bbox: Value, score: Value, thresh: float, limit: int) -> Value:
    """The positions kept, best first."""
    kept = g.NonMaxSuppression(bbox.expand(0), score.reshape(1, 1, -1), [limit], [float(thresh)])
    return g.Gather(kept, 2, axis=1)


def select_detections(g: Graph, model: Any, bbox: Value, logits: Value) -> list[Value]:
    """`bbox` is (classes, R, 4) without the background, and `logits` is (R, classes) with it."""
    threshold = g.constant([float(model.score_thresh)], SCORE_THRESH)
    by_class = g.Transpose(g.Softmax(logits).last(1, 1 << 30))
    scores, rows = g.top(by_class, getattr(model, "max_candidates", None))
    bbox = g.GatherND(bbox, rows.expand(-1), batch_dims=1)
    # Each class is a batch of its own, so that it has its own boxes.
    kept = g.NonMaxSuppression(
        bbox, scores.expand(1), [1 << 30], [float(model.nms_thresh)], threshold
    )
    kept = g.Gather(kept, [0, 2], axis=1)
    score, best = g.top(g.GatherND(scores, kept), getattr(model, "max_detections", None))
    found, label = g.GatherND(bbox, kept[best]), g.Gather(kept[best], 0, axis=1)
    if getattr(model, "vote_thresh", None):
        voters, weights = bbox[label], scores[label]
        close = g.GreaterOrEqual(_ious(g, found.expand(1), voters), float(model.vote_thresh))
        weights = weights * g.And(close, g.GreaterOrEqual(weights, threshold)).astype(np.float32)
        total = g.ReduceSum(weights, [1])
        mean = g.ReduceSum(voters * weights.expand(-1), [1], keepdims=0) / g.Max(total, 1e-30)
        found = g.Where(g.Greater(total, 0.0), mean, found)
    return [found, label, score]


def without_empty(g: Graph, bbox: Value, label: Value, score: Value) -> list[Value]:
    keep = g.Greater(shortest_side(g, bbox), 0.0).positions()
    return [bbox[keep], label[keep], score[keep]]


def area(g: Graph, sides: Value) -> Value:
    return g.Gather(sides, 0, axis=-1) * g.Gather(sides, 1, axis=-1)


def _ious(g: Graph, a: Value, b: Value) -> Value:
    common = area(g, g.Relu(g.Min(a.last(2, 4), b.last(2, 4)) - g.Max(a.last(0, 2), b.last(0, 2))))
    return common / (area(g, extent(a)) + area(g, extent(b)) - common)
