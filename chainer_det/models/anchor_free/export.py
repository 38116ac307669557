"""The anchor-free detector's `detect` as an ONNX graph."""

import numpy as np

from chainer_det.models.anchor_free.network import DISTANCE_UNITS, DISTANCES, AnchorFree
from chainer_det.models.decoding import SAME_BOX_IOU
from chainer_det.onnx import boxes
from chainer_det.onnx.graph import Graph, Value
from chainer_det.onnx.images import network_input, pad_to
from chainer_det.onnx.tracing import trace
from chainer_det.structures.boxes import MAX_LOG_SCALE


def onnx_graph(g: Graph, model: AnchorFree, image: Value) -> list[Value]:
    original, coarsest = g.Shape(image, start=1), model.strides[-1]
    sides = original.astype(np.float64)
    zoom = g.Min(
        g.Div(np.float64(model.insize), g.Sqrt(sides[0] * sides[1])), np.float64(model.max_zoom)
    )
    size = g.Max(g.Round(sides * zoom).astype(np.int64), 1)
    padded = (size + (coarsest - 1)) / coarsest * coarsest
    x = pad_to(g, network_input(g, image, size, model.mean), size, padded)
    maps = trace(g, model.maps, x, (1, 3, 2 * coarsest, 2 * coarsest))
    maps, of_shapes = maps[: 2 * len(model.strides)], maps[2 * len(model.strides) :]

    logits = g.Concat(*(boxes.rows(g, h, model.n_fg_class) for h in maps[0::2]), axis=0)
    levels = []
    for distances, stride in zip(maps[1::2], model.strides):
        centres = boxes.shifted(g, np.full((1, 4), stride / 2), stride, distances)
        if model.refiner:
            logs = DISTANCES.read_in_onnx(g, boxes.rows(g, distances, 4))
        else:
            logs = g.Clip(boxes.rows(g, distances, 4), -MAX_LOG_SCALE, MAX_LOG_SCALE)
        levels.append(centres + g.Exp(logs) * (DISTANCE_UNITS * stride))
    bbox = g.Concat(*levels, axis=0)
    if model.refiner:
        _, surest = g.top(g.ReduceMax(logits, axes=[1], keepdims=0), model.n_refined)
        refined = model.refiner.in_onnx(g, of_shapes.pop(0), bbox[surest])
        bbox = g.ScatterND(bbox, surest.expand(1), refined)
    bbox, scores = g.Expand(bbox, [model.n_fg_class, 1, 1]), g.Sigmoid(logits)
    fields = [codes[0] for codes in of_shapes[:1]]
    bbox, *columns = boxes.select_detections(
        g, bbox, scores, *model.selection_of_boxes(), fields=fields
    )
    bbox = bbox * (boxes.for_both_corners(g, original) / boxes.for_both_corners(g, size))
    found = boxes.without_empty(g, boxes.clip(g, bbox, original), *columns)
    if model.shapes:
        extent = original.astype(np.float32)
        seen_at = size.astype(np.float32) / extent
        found[3] = model.shapes.decode_in_onnx(
            g, found[0], found[3], extent, seen_at, *of_shapes[1:]
        )
        found = model.shapes.distinct_in_onnx(g, found, model.selection())
    if model.sharing_labels is not None and model.n_fg_class > 1:
        rivals = ~np.eye(model.n_fg_class, dtype=bool)
        for one, other in model.sharing_labels:
            rivals[one, other] = rivals[other, one] = False
        found = boxes.with_one_class_each(g, found, rivals, SAME_BOX_IOU)
    return found
