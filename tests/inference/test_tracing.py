import functools

import chainer.functions as F
import numpy as np
import onnxruntime
import pytest

from chainer_det.onnx.graph import Graph, Value
from chainer_det.onnx.tracing import trace

RANDOM = np.random.default_rng(0)
X, W = RANDOM.random((1, 2, 4, 5), "f"), RANDOM.random((2, 3, 4, 3), "f")
resize = functools.partial(F.resize_images, output_shape=(9, 7))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.deconvolution_2d(x, W, W[0, :, 0, 0], stride=(2, 3), pad=(1, 0)),
        resize,
        lambda x: resize(x, align_corners=False),
        lambda x: resize(x, mode="nearest"),
        lambda x: F.broadcast_to(x[:, :1], (1, 3, 4, 5)),
        lambda x: F.softmax(x, axis=2),
        lambda x: F.layer_normalization(x.reshape(-1, 4), W[0, 0, :, 0], W[1, 0, :, 0], eps=0.1),
    ],
)
def test_a_traced_function_computes_what_chainer_does(function):
    g, expected = Graph(), function(F.identity(X)).array
    (y,) = trace(g, lambda x: [function(x)], Value(g, "x"), X.shape)
    model = g.model({"x": X.shape}, {"y": (y, np.float32, expected.shape)})
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})
    np.testing.assert_allclose(found, expected, atol=1e-5)
