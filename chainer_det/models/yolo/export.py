"""Builds YOLO's `detect` as an ONNX graph."""

import numpy as np

from chainer_det.data.augment.darknet import GREY
from chainer_det.models.yolo.network import YOLO
from chainer_det.models.yolo.slots import FIRST_CLASS, OBJECTNESS
from chainer_det.onnx import boxes
from chainer_det.onnx.graph import Graph, Value
from chainer_det.onnx.images import fit_inside, network_input
from chainer_det.onnx.tracing import trace
from chainer_det.structures.boxes import MAX_LOG_SCALE


def onnx_graph(g: Graph, model: YOLO, image: Value) -> list[Value]:
    original, frame = g.Shape(image, start=1), model.frame
    size, grey = fit_inside(g, original, frame), np.reshape(GREY, (3, 1, 1)).astype(np.float32)
    margin = g.Sub(list(frame), size)
    corner = margin / 2
    pads = g.Concat([0, 0], corner, [0, 0], margin - corner, axis=0)
    x = g.Pad(network_input(g, image, size, grey), pads) + (grey - model.mean)
    (y,) = trace(g, lambda x: [model.outputs(x)], x * float(model.input_scale), (1, 3, *frame))

    y, slots = y[0], model.slots(frame)
    centre = (g.Sigmoid(y.last(0, 2)) + slots.cell) * slots.stride
    half = g.Exp(g.Min(y.last(2, OBJECTNESS), MAX_LOG_SCALE)) * (slots.anchor / 2)
    logits = y.last(FIRST_CLASS, FIRST_CLASS + model.n_fg_class)
    classes = g.Softmax(logits) if model.exclusive_classes else g.Sigmoid(logits)
    bbox, label, score = boxes.select_detections(
        g,
        g.Expand(g.Concat(centre - half, centre + half, axis=1), [model.n_fg_class, 1, 1]),
        g.Sigmoid(y.last(OBJECTNESS, FIRST_CLASS)) * classes,
        *model.selection(),
    )
    zoom = boxes.for_both_corners(g, original) / boxes.for_both_corners(g, size)
    bbox = (bbox - boxes.for_both_corners(g, corner)) * zoom
    return boxes.without_empty(g, boxes.clip(g, bbox, original), label, score)
