"""A model's `detect` as an ONNX model, from the image to its boxes, labels and scores."""

from typing import TYPE_CHECKING

import chainer

from chainer_det.errors import UserError
from chainer_det.models.detector_model import DetectorModel
from chainer_det.models.detr.export import onnx_graph as detr_graph
from chainer_det.models.detr.network import DETR
from chainer_det.onnx.graph import Graph, Shape, Value
from chainer_det.registry import family_of
from chainer_det.structures.boxes import Size

if TYPE_CHECKING:
    import onnx

INPUT = "image"


def build_onnx(model: chainer.Link, size: Size | None = None) -> "onnx.ModelProto":
    """With `size`, it takes only images of that height and width."""
    family = family_of(model)
    onnx_graph = family.onnx_graph if family else detr_graph if isinstance(model, DETR) else None
    if onnx_graph is None or not isinstance(model, DetectorModel):
        raise UserError(
            f"{type(model).__name__}.predict cannot be exported: only the built-in models can, "
            "with any backbone"
        )
    g = Graph()
    declared = {name: output for task in model.tasks for name, output in task.onnx_outputs.items()}
    values = onnx_graph(g, model, Value(g, INPUT))
    fixed: dict[int | str, int] = dict(zip(("height", "width"), size or ()))
    outputs: dict[str, tuple[Value, type, Shape]] = {
        name: (value.astype(dtype), dtype, [fixed.get(axis, axis) for axis in shape])
        for (name, (dtype, shape)), value in zip(declared.items(), values, strict=True)
    }
    return g.model({INPUT: [3, *(size or ("height", "width"))]}, outputs)
