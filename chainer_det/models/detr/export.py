"""Builds DETR's `detect` as an ONNX graph."""

from chainer_det.models.detr.network import DETR, TO_CORNERS
from chainer_det.models.detr.weights import COCO_IDS
from chainer_det.onnx import boxes, threshold
from chainer_det.onnx.graph import Graph, Value
from chainer_det.onnx.images import network_input, resized
from chainer_det.onnx.tracing import trace


def onnx_graph(g: Graph, model: DETR, image: Value) -> list[Value]:
    original = g.Shape(image, start=1)
    short, long = g.ReduceMin(original), g.ReduceMax(original)
    size = g.Min(original * model.min_size / short, (original * model.max_size + long / 2) / long)
    size = g.Max(size, 1)
    x = network_input(g, resized(g, image, g.Min(original, size * 2))[0], size, model.mean)
    fractions, probabilities = trace(g, model, x, (1, 3, 64, 64))

    score, label = g.top(g.Gather(probabilities, list(COCO_IDS.values()), axis=1), 1)
    score, order = g.top(score.reshape(-1), None)
    sure = threshold.reaching(g, score, model.score_thresh)
    bbox = g.MatMul(fractions, TO_CORNERS) * boxes.for_both_corners(g, original)
    bbox, label = boxes.clip(g, bbox, original)[order[sure]], label.reshape(-1)[order[sure]]
    return boxes.without_empty(g, bbox, label, score[sure])
