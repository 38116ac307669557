"""The score thresholds of an export: named constants, which can be turned into inputs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from chainer_det.errors import import_extra
from chainer_det.onnx.graph import Graph, Value
from chainer_det.structures.boxes import Array

if TYPE_CHECKING:
    from onnx import ModelProto

SCORE_THRESH = "score_thresh"  # If the classes have their own, this is the lowest.
CLASS_THRESH = "class_thresh"


def constant(g: Graph, value: float) -> Value:
    return g.constant([float(value)], SCORE_THRESH)


def reaching(g: Graph, score: Value, value: float) -> Value:
    """Returns the positions of the scores that are `value` or more."""
    return g.GreaterOrEqual(score, constant(g, value)).positions()


def reaching_own(g: Graph, score: Value, label: Value, by_label: Sequence[float]) -> Value:
    """Returns the positions of the scores that reach the threshold of their label."""
    # A spare row, since OpenCV fails on empty arrays here.
    score, label = g.Concat(score, [-1.0], axis=0), g.Concat(label, [0], axis=0)
    return g.GreaterOrEqual(score, g.constant(by_label, CLASS_THRESH)[label]).positions()


def make_inputs(model: "ModelProto") -> dict[str, Array]:
    """Replaces the constants with inputs, and returns their values. A segmenter has none."""
    onnx, values = import_extra("onnx", "onnx"), {}
    for tensor in [t for t in model.graph.initializer if t.name in (SCORE_THRESH, CLASS_THRESH)]:
        values[tensor.name] = onnx.numpy_helper.to_array(tensor)
        declared = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(declared)
        model.graph.initializer.remove(tensor)
    return values


def make_constants(model: "ModelProto", values: Mapping[str, Array]) -> None:
    """Undoes `make_inputs`."""
    from_array = import_extra("onnx", "onnx").numpy_helper.from_array
    for declared in [own for own in model.graph.input if own.name in values]:
        model.graph.initializer.append(from_array(values[declared.name], declared.name))
        model.graph.input.remove(declared)
