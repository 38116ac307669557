import logging

import chainer.functions as F
import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

from chainer_det.onnx.graph import Graph, Value
from chainer_det.onnx.quantisation import quantised
from chainer_det.onnx.tracing import trace

RANDOM = np.random.default_rng(0)
SHAPE = (1, 8, 24, 24)


def smooth_images():
    """Like a photo's feature maps, these are smooth and far from zero."""
    for seed in range(8):
        coarse = np.random.default_rng(seed).normal(3, 1, (4, 4, 8)).astype("f")
        yield {"x": cv2.resize(coarse, (24, 24)).transpose(2, 0, 1)[None].copy()}


def exported(network):
    g = Graph()
    (y,) = trace(g, lambda x: [network(x)], Value(g, "x"), SHAPE)
    return g.model({"x": SHAPE}, {"y": (y, np.float32, ["rows", "columns"])})


def outputs(model):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return np.array([session.run(None, inputs)[0] for inputs in smooth_images()])


def error(model, reference):
    exact = outputs(reference)
    return np.sqrt(np.mean((outputs(model) - exact) ** 2) / exact.var(axis=(0, 1)).mean())


@pytest.mark.parametrize("groups", [1, 2])
def test_rounding_loses_far_less_than_the_plain_tool_does(groups, capfd, monkeypatch):
    from onnxruntime import quantization

    filters = RANDOM.normal(0, 0.1, (16, 8 // groups, 3, 3)).astype("f")
    filters[:, 0, 0, :2] = (
        4,
        -4,
    )  # An edge detector sets the scale, so the rest is rounded coarsely.
    filters -= filters.mean(axis=(1, 2, 3), keepdims=True)
    last, bias = RANDOM.normal(0, 1, (4, 16, 1, 1)).astype("f"), np.ones(16, "f")

    def network(x):  # Two layers share their filters and their bias.
        a, b = (F.relu(F.convolution_2d(h, filters, bias, groups=groups)) for h in (x, x * 0.5))
        return F.convolution_2d(a + b, last).transpose(0, 2, 3, 1).reshape(-1, 4)

    model = exported(network)
    monkeypatch.setattr(logging.root, "handlers", [])
    ours = quantised(model, smooth_images)
    assert not logging.root.handlers and capfd.readouterr().err == ""
    onnx.checker.check_model(ours, full_check=True)
    kinds = {tuple(t.dims): t.data_type for t in ours.graph.initializer if len(t.dims) == 4}
    assert kinds == {filters.shape: onnx.TensorProto.INT8, last.shape: onnx.TensorProto.FLOAT}

    class Reader(quantization.CalibrationDataReader):
        inputs = smooth_images()

        def get_next(self):
            return next(self.inputs, None)

    onnx.save(model, "float.onnx")
    options = {"per_channel": True, "reduce_range": True}
    quantization.quantize_static("float.onnx", "plain.onnx", Reader(), **options)
    assert error(ours, model) < 0.5 * error(onnx.load("plain.onnx"), model)


@pytest.mark.parametrize("bias", [None, np.ones(500, "f")])
def test_a_large_linear_layer_shrinks_to_a_quarter(bias):
    weights = RANDOM.normal(0, 1, (500, 576)).astype("f")
    weights -= weights.mean(axis=1, keepdims=True)
    model = exported(lambda x: F.linear(x.reshape(-1, 576), weights, bias))
    small = quantised(model, smooth_images)
    assert small.ByteSize() < 0.27 * model.ByteSize() and error(small, model) < 0.1
