"""Builds the classifier's `detect` as an ONNX graph."""

import numpy as np

from chainer_det.models.classifier.network import Classifier
from chainer_det.onnx import threshold
from chainer_det.onnx.graph import Graph, Value
from chainer_det.onnx.tracing import trace


def onnx_graph(g: Graph, model: Classifier, image: Value) -> list[Value]:
    """Returns the labels and the scores of the classes that reach the threshold, best first."""
    x = (_prepared(g, model, image) - np.asarray(model.mean, np.float32)).expand(0)
    (features,) = trace(g, lambda x: [model.backbone(x)[-1]], x, (1, 3, *model.size))
    pooled = g.ReduceMean(features, axes=[2, 3], keepdims=0)
    logits = g.Gemm(pooled, model.fc.W.array, model.fc.b.array, transB=1)
    score, label = g.top((g.Sigmoid if model.multi_label else g.Softmax)(logits)[0], None)
    sure = threshold.reaching(g, score, model.score_thresh)
    return [label[sure], score[sure]]


def _prepared(g: Graph, model: Classifier, image: Value) -> Value:
    """Crops and resizes as `Classifier.prepare` does."""
    size, target = g.Shape(image, start=1), np.array(model.size, np.float64)
    if model.center_crop:
        zoom = g.ReduceMin(size.astype(np.float64) / target) * np.float64(model.center_crop)
        cropped = g.Max(g.Round(zoom * target).astype(np.int64), 1)
        start = (size - cropped) / 2
        image, size = g.Slice(image, start, start + cropped, [1, 2]), cropped
    larger = g.Greater(size, list(model.size))
    shrinks = g.And(larger[0], larger[1])
    rows, columns = (_resampling(g, size[axis], model.size[axis], shrinks) for axis in (0, 1))
    return g.Round(g.MatMul(g.MatMul(rows, image), g.Transpose(columns)))


def _resampling(g: Graph, length: Value, new_length: int, by_area: Value) -> Value:
    """Returns the (new_length, length) matrix of OpenCV's area or linear resizing.

    ONNX's own `Resize` cannot average over areas.
    """
    length = length.astype(np.float32)
    step, pixel = length / float(new_length), g.Range(0.0, length, 1.0)
    start = step * np.arange(new_length, dtype=np.float32)[:, None]
    area = g.Relu(g.Min(start + step, pixel + 1.0) - g.Max(start, pixel)) / step
    centre = g.Clip(start + step / 2.0 - 0.5, 0.0, length - 1.0)
    return g.Where(by_area, area, g.Relu(g.Sub(1.0, g.Abs(centre - pixel))))
