"""The score threshold of an export: a named constant, which can be turned into an input."""

from typing import TYPE_CHECKING

import numpy as np

from chainer_det.errors import import_extra
from chainer_det.onnx.graph import Graph, Value

if TYPE_CHECKING:
    from onnx import ModelProto

SCORE_THRESH = "score_thresh"


def constant(g: Graph, value: float) -> Value:
    return g.constant([float(value)], SCORE_THRESH)


def reaching(g: Graph, score: Value, value: float) -> Value:
    """Returns the positions of the scores that are `value` or more."""
    return g.GreaterOrEqual(score, constant(g, value)).positions()


def make_input(model: "ModelProto") -> float | None:
    """Replaces the constant with an input, and returns its value. A segmenter has none."""
    onnx = import_extra("onnx", "onnx")
    for position, tensor in enumerate(model.graph.initializer):
        if tensor.name == SCORE_THRESH:
            (value,) = onnx.numpy_helper.to_array(tensor).tolist()
            declared = onnx.helper.make_tensor_value_info(SCORE_THRESH, tensor.data_type, [1])
            model.graph.input.append(declared)
            del model.graph.initializer[position]
            return value
    return None


def make_constant(model: "ModelProto", value: float) -> None:
    """Undoes `make_input`, with a new value."""
    if model.graph.input[-1].name == SCORE_THRESH:
        from_array = import_extra("onnx", "onnx").numpy_helper.from_array
        model.graph.initializer.append(from_array(np.array([value], np.float32), SCORE_THRESH))
        del model.graph.input[-1]
