"""Builds multi-task SSD's `detect` as an ONNX graph."""

import numpy as np

from chainer_det.models.multitask.network import MultiTask
from chainer_det.models.ssd.export import detections, prepared
from chainer_det.models.ssd.network import frame_of
from chainer_det.onnx.graph import Graph, Value
from chainer_det.onnx.tracing import trace
from chainer_det.tasks.boxes import BOXES
from chainer_det.tasks.class_masks import CLASS_MASKS


def onnx_graph(g: Graph, model: MultiTask, image: Value) -> list[Value]:
    """Return boxes, labels and scores. With segmentation, add an int32 mask of the image's size."""
    x, original, size = prepared(g, model, image)
    shape = (1, 3, *frame_of(model))
    outputs = trace(g, lambda x: [y for y in model(x) if y is not None], x, shape)
    if BOXES in model.tasks:
        results = detections(g, model, outputs[0], outputs[1], original, size)
    else:
        columns = (((0, 4), np.float32), ((0,), np.int64), ((0,), np.float32))
        results = [g.constant(np.zeros(empty, kind)) for empty, kind in columns]
    if CLASS_MASKS in model.tasks:
        logits = g.Slice(outputs[-1], [0, 0], size, [2, 3])
        enlarged = g.Concat([1, model.n_fg_class + 1], original, axis=0)
        logits = g.Resize(logits, None, None, enlarged, mode="linear")
        results.append(g.ArgMax(logits[0], axis=0, keepdims=0).astype(np.int32))
    return results
