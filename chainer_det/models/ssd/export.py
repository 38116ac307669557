"""Builds SSD's `detect` as an ONNX graph."""

import numpy as np

from chainer_det.models.ssd.anchors import default_boxes, offset_scale
from chainer_det.models.ssd.network import SSDPrediction, frame_of
from chainer_det.onnx import boxes
from chainer_det.onnx.graph import Graph, Value
from chainer_det.onnx.images import fit_inside, network_input, pad_to
from chainer_det.onnx.tracing import trace


def onnx_graph(g: Graph, model: SSDPrediction, image: Value) -> list[Value]:
    x, original, size = prepared(g, model, image)
    offsets, logits = trace(g, model, x, (1, 3, *frame_of(model)))
    return detections(g, model, offsets, logits, original, size)


def prepared(g: Graph, model: SSDPrediction, image: Value) -> tuple[Value, Value, Value]:
    """Return the network's input, the image's own size, and its size within the input."""
    original, frame = g.Shape(image, start=1), frame_of(model)
    size = fit_inside(g, original, frame) if model.keep_aspect else g.constant(list(frame))
    x = pad_to(g, network_input(g, image, size, model.mean), size, list(frame))
    return x, original, size


def detections(
    g: Graph, model: SSDPrediction, offsets: Value, logits: Value, original: Value, size: Value
) -> list[Value]:
    anchors = g.constant(default_boxes(model).astype(np.float32))
    bbox = boxes.decode(g, anchors, offsets * offset_scale(model))
    for_each_class = g.Expand(bbox, [model.n_fg_class, 1, 1])
    bbox, label, score = boxes.select_detections(
        g, for_each_class, boxes.class_scores(g, logits[0]), *model.selection()
    )
    bbox = bbox * (boxes.for_both_corners(g, original) / boxes.for_both_corners(g, size))
    if model.clips_boxes:
        return boxes.without_empty(g, boxes.clip(g, bbox, original), label, score)
    return [bbox, label, score]
