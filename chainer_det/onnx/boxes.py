"""Decodes and suppresses boxes in ONNX, as `models/decoding.py` does in NumPy."""

from collections.abc import Sequence

import numpy as np

from chainer_det.onnx import threshold
from chainer_det.onnx.graph import Graph, Value
from chainer_det.structures.boxes import MAX_LOG_SCALE

_N_ROUNDS = 11


def rows(g: Graph, predictions: Value, width: int) -> Value:
    """Reshapes a map of predictions into one row for each anchor."""
    return g.Transpose(predictions, perm=[0, 2, 3, 1]).reshape(-1, width)


def shifted(g: Graph, first_cell: np.ndarray, stride: float, feature_map: Value) -> Value:
    """Repeats the boxes of the first cell at each cell of `feature_map`."""
    grid, step = g.Shape(feature_map).astype(np.float32), float(stride)
    down = g.Range(0.0, grid[2], 1.0).reshape(-1, 1, 1, 1) * [step, 0.0, step, 0.0]
    across = g.Range(0.0, grid[3], 1.0).reshape(1, -1, 1, 1) * [0.0, step, 0.0, step]
    return (down + across + first_cell.astype(np.float32)).reshape(-1, 4)


def decode(g: Graph, anchors: Value, offsets: Value) -> Value:
    size = extent(anchors)
    centre = anchors.last(0, 2) + size * (offsets.last(0, 2) + 0.5)
    half = size * g.Exp(g.Min(offsets.last(2, 4), MAX_LOG_SCALE)) * 0.5
    return g.Concat(centre - half, centre + half, axis=-1)


def extent(bbox: Value) -> Value:
    return bbox.last(2, 4) - bbox.last(0, 2)


def for_both_corners(g: Graph, size: Value) -> Value:
    """Repeats a height and a width into four floats, to scale or clip boxes with."""
    return g.Tile(size, [2]).astype(np.float32)


def clip(g: Graph, bbox: Value, size: Value) -> Value:
    return g.Min(g.Max(bbox, 0.0), for_both_corners(g, size))


def shortest_side(g: Graph, bbox: Value) -> Value:
    return g.ReduceMin(extent(bbox), axes=[-1], keepdims=0)


def suppress(g: Graph, bbox: Value, thresh: float, limit: int) -> Value:
    """Returns the positions of the boxes to keep. The boxes must be sorted best first."""
    # Ranks stand in for the logits, since OpenCV drops scores below 0.
    ranks = g.Range(g.Shape(bbox).astype(np.float32)[0], 0.0, -1.0).reshape(1, 1, -1)
    kept = g.NonMaxSuppression(bbox.expand(0), ranks, [limit], [float(thresh)])
    return g.Gather(kept, 2, axis=1)


def class_scores(g: Graph, logits: Value) -> Value:
    return g.Softmax(logits).last(1, 1 << 30)


def select_detections(
    g: Graph,
    bbox: Value,
    scores: Value,
    score_thresh: float,
    nms_thresh: float,
    max_candidates: int | None = None,
    vote_thresh: float | None = None,
    max_detections: int | None = None,
    lowest_voter: float = 0,
    fields: Sequence[Value] = (),
) -> list[Value]:
    """`bbox` is (classes, R, 4), and `scores` is (R, classes). Each of `fields` has R rows."""
    lowest = threshold.constant(g, score_thresh)
    scores, order = g.top(g.Transpose(scores), max_candidates)
    bbox = g.GatherND(bbox, order.expand(-1), batch_dims=1)
    # Each class is a batch of its own, so that it has its own boxes.
    kept = g.NonMaxSuppression(bbox, scores.expand(1), [1 << 30], [float(nms_thresh)], lowest)
    kept = g.Gather(kept, [0, 2], axis=1)
    score, best = g.top(g.GatherND(scores, kept), max_detections)
    found, label = g.GatherND(bbox, kept[best]), g.Gather(kept[best], 0, axis=1)
    if vote_thresh:
        # OpenCV fails on empty arrays here, so a spare row is added and later dropped.
        found, classes = g.Concat(found, [[0.0] * 4], axis=0), g.Concat(label, [0], axis=0)
        voters, weights = bbox[classes], scores[classes]
        close = g.GreaterOrEqual(_ious(g, found.expand(1), voters), float(vote_thresh))
        votes = g.And(close, g.GreaterOrEqual(weights, float(lowest_voter)))
        weights = weights * votes.astype(np.float32)
        total = g.ReduceSum(weights, [1])
        mean = g.ReduceSum(voters * weights.expand(-1), [1], keepdims=0) / g.Max(total, 1e-30)
        own = g.Concat(score, [0.0], axis=0).reshape(-1, 1)
        voted = g.And(g.Greater(total, 0.0), g.GreaterOrEqual(own, float(lowest_voter)))
        found = g.Slice(g.Where(voted, mean, found), [0], [-1], [0])
    return [found, label, score, *(field[g.GatherND(order, kept[best])] for field in fields)]


def without_rotated_repeats(g: Graph, found: Sequence[Value], nms_thresh: float) -> Value:
    """Returns the positions to keep. `found` is boxes, labels, scores and corners, best first."""
    bbox, label, _, points = found
    # A spare row, since a product of no rows fails.
    bbox, label = g.Concat(bbox, [[0.0] * 4], axis=0), g.Concat(label, [-1], axis=0)
    points = g.Concat(points, [[[0.0] * 2] * 4], axis=0)
    centres = g.ReduceMean(points, axes=[1], keepdims=0)
    sides = g.Gather(points, [1, 3], axis=1) - g.Gather(points, [0], axis=1)
    # In these matrices, a row is the better detection, and a column the one that may go.
    gaps = g.Transpose(centres).expand(0) - centres.expand(2)
    outside = g.Abs(g.MatMul(sides, gaps)) * 2.0 - g.ReduceSum(sides * sides, [2])
    holds = g.Less(g.ReduceMax(outside, axes=[1], keepdims=0), 0.0)
    overlaps = g.Greater(_ious(g, bbox.expand(1), bbox.expand(0)), float(nms_thresh))
    places = g.Range(0, g.Shape(bbox)[0], 1)
    rivals = g.And(g.Equal(label.expand(1), label), g.Less(places.expand(1), places))
    goes = g.And(g.And(holds, overlaps), rivals).astype(np.float32)
    # Only a detection that stays removes others. Each round settles one more link of such chains.
    stays = g.Less(g.ReduceSum(goes, [0]), 0.5)
    for _ in range(_N_ROUNDS):
        stays = g.Less(g.MatMul(stays.astype(np.float32), goes), 0.5)
    return g.Slice(stays.reshape(-1), [0], [-1]).positions()


def with_one_class_each(
    g: Graph, found: Sequence[Value], rivals: np.ndarray, thresh: float
) -> list[Value]:
    """`found` is boxes, labels and more, best first. `rivals` says which classes may not share."""
    # A spare row, since OpenCV fails on empty arrays here.
    bbox, label = (
        g.Concat(found[0], [[0.0, 0.0, 1.0, 1.0]], axis=0),
        g.Concat(found[1], [0], axis=0),
    )
    places = g.Range(0, g.Shape(bbox)[0], 1)
    close = g.GreaterOrEqual(_ious(g, bbox.expand(1), bbox.expand(0)), thresh)
    outranks = g.And(close, g.Less(places.expand(1), places)).astype(np.float32)
    outranks *= g.Gather(g.Gather(rivals.astype(np.float32), label), label, axis=1)
    stays = g.Less(g.ReduceSum(outranks, [0], keepdims=0), 0.5)
    keep = g.Slice(stays, [0], [-1]).positions()
    return [column[keep] for column in found]


def without_empty(g: Graph, bbox: Value, *columns: Value) -> list[Value]:
    keep = g.Greater(shortest_side(g, bbox), 0.0).positions()
    return [column[keep] for column in (bbox, *columns)]


def area(g: Graph, sides: Value) -> Value:
    return g.Gather(sides, 0, axis=-1) * g.Gather(sides, 1, axis=-1)


def _ious(g: Graph, a: Value, b: Value) -> Value:
    common = area(g, g.Relu(g.Min(a.last(2, 4), b.last(2, 4)) - g.Max(a.last(0, 2), b.last(0, 2))))
    return common / (area(g, extent(a)) + area(g, extent(b)) - common)
