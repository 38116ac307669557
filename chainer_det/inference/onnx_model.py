"""A model's `detect` as an ONNX model, from the image to its boxes, labels and scores."""

from typing import TYPE_CHECKING

import chainer
import numpy as np

from chainer_det.errors import UserError
from chainer_det.models.detector_model import DetectorModel
from chainer_det.onnx.graph import Graph, Shape, Value
from chainer_det.registry import family_of
from chainer_det.structures.boxes import Size

if TYPE_CHECKING:
    import onnx

INPUT = "image"


def build_onnx(model: chainer.Link, size: Size | None = None) -> "onnx.ModelProto":
    """With `size`, it takes only images of that height and width."""
    family = family_of(model)
    if family is None or not isinstance(model, DetectorModel):
        raise UserError(
            f"{type(model).__name__}.predict cannot be exported: only the built-in detectors can, "
            "with any backbone"
        )
    g = Graph()
    bbox, label, score, *masks = family.onnx_graph(g, model, Value(g, INPUT))
    sides = size or ("height", "width")
    outputs: dict[str, tuple[Value, type, Shape]] = {
        "boxes": (bbox, np.float32, ["detections", 4]),
        "labels": (label.astype(np.int32), np.int32, ["detections"]),
        "scores": (score, np.float32, ["detections"]),
    }
    if masks:
        outputs["mask"] = (masks[0].astype(np.int32), np.int32, sides)
    return g.model({INPUT: [3, *sides]}, outputs)
