"""Builds the ONNX model of a detector, and checks that ONNX Runtime gives the same answers."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import chainer
import cv2
import numpy as np

from chainer_det.data import Shapes
from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.tiles import Tiles
from chainer_det.errors import UserError
from chainer_det.inference.detector import Detector
from chainer_det.inference.onnx_model import INPUT, Metadata, OnnxModel, weights_reference
from chainer_det.models.detector_model import DetectorModel, with_threshold
from chainer_det.models.detr.export import onnx_graph as detr_graph
from chainer_det.models.detr.network import DETR
from chainer_det.onnx import threshold
from chainer_det.onnx.graph import Graph, Shape, Value
from chainer_det.onnx.quantisation import quantised
from chainer_det.registry import family_of
from chainer_det.runs.migrate import EXPORT_FORMAT
from chainer_det.runtime.progress import progress
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.threshold import Threshold

if TYPE_CHECKING:
    from onnx import ModelProto

N_CALIBRATION_IMAGES = 32


def build_onnx(
    model: chainer.Link, size: Size | None = None, by_label: Sequence[float] = ()
) -> "ModelProto":
    """Returns the model's `detect` as a graph. With `size`, it takes only images of that size.

    `by_label` are the classes' own thresholds, of which the model's is the lowest.
    """
    family = family_of(model)
    onnx_graph = family.onnx_graph if family else detr_graph if isinstance(model, DETR) else None
    if onnx_graph is None or not isinstance(model, DetectorModel):
        raise UserError(
            f"{type(model).__name__}.predict cannot be exported: only the built-in models can, "
            "with any backbone"
        )
    g = Graph()
    declared = {name: output for task in model.tasks for name, output in task.onnx_outputs.items()}
    values = dict(zip(declared, onnx_graph(g, model, Value(g, INPUT)), strict=True))
    if by_label:
        keep = threshold.reaching_own(g, values["scores"], values["labels"], by_label)
        values |= {k: v[keep] for k, v in values.items() if declared[k].shape[0] == "detections"}
    fixed: dict[int | str, int] = dict(zip(("height", "width"), size or ()))
    outputs: dict[str, tuple[Value, type, Shape]] = {
        name: (values[name].astype(dtype), dtype, [fixed.get(axis, axis) for axis in shape])
        for name, (dtype, shape) in declared.items()
    }
    return g.model({INPUT: [3, *(size or ("height", "width"))]}, outputs)


def in_float32(
    detector: Detector, out: Path, in_force: Threshold, size: Size | None
) -> "ModelProto":
    """Returns the whole export, with its metadata. `out` is where it will be written."""
    detector.use_preset("evaluate")
    lowest_score = getattr(detector.model, "score_thresh", 0)
    detector.score_thresh = in_force.lowest
    with detector.computing():
        model = build_onnx(detector.model, size, in_force.by_label)
    tiles, stored, sharing = detector.tiles, detector.stored, detector.model.sharing_labels
    Metadata(
        list(detector.label_names),
        EXPORT_FORMAT,
        detector.category_ids,
        {task.name: task.as_json() for task in detector.tasks},
        tiles and Tiles(tiles.size, tiles.shared),
        detector.image_rule,
        lowest_score,
        detector.model.detection_limit(),
        None if sharing is None else list(sharing),
        in_force.value if in_force.by_label else None,
        weights_reference(stored.file, out) if stored else None,
    ).write(model)
    shape = "(3, {}, {}), RGB, 0 to 255".format(*size or ("height", "width"))
    model.metadata_props.add(key="image", value=f"float32 {shape}{'' if size else ', any size'}")
    if any(output.name == "boxes" for output in model.graph.output):
        model.metadata_props.add(
            key="boxes", value="y_min, x_min, y_max, x_max in the image's pixels"
        )
    return model


def in_int8(model: "ModelProto", dataset: DetectionDataset) -> "ModelProto":
    """Returns an 8-bit copy of an export, calibrated on images from all over `dataset`."""
    runner, model = OnnxModel(model, 1), copy.deepcopy(model)
    tiles = runner.metadata.tiles
    runner.score_thresh = 0  # ONNX Runtime 1.20 cannot calibrate if an image has no detection.
    values = threshold.make_inputs(model)  # The tools might rename a constant.
    result = quantised(model, lambda: map(runner.inputs, _calibration_images(dataset, tiles)))
    threshold.make_constants(result, values)
    return result


def _calibration_images(dataset: DetectionDataset, tiles: Tiles | None) -> Iterator[Array]:
    """Yields what the network sees in prediction: whole images and, with `tiles`, mostly tiles."""
    rng = np.random.default_rng(0)
    chosen = rng.permutation(len(dataset))[:N_CALIBRATION_IMAGES].tolist()
    for i, is_whole in zip(progress(chosen, "Calibrating"), itertools.cycle([False] * 3 + [True])):
        pixels = dataset.pixels(i)
        if tiles and not is_whole:
            top, left, bottom, right = rng.choice(tiles.windows((len(pixels), pixels.shape[1])))
            pixels = pixels[top:bottom, left:right]
        yield pixels


def generated_images() -> list[Array]:
    shapes = Shapes("export", 2, 256)
    return [cv2.resize(shapes.pixels(i), size) for i, size in enumerate(((333, 250), (210, 290)))]


def agreement(detector: Detector, exported: OnnxModel, images: Sequence[Array]) -> float:
    """Returns the share of our answers that the export repeats, for the task with the lowest."""
    exported.score_thresh = 0  # There is then something to compare on any image.
    with detector.computing():
        ours = [with_threshold(detector.model, 0).detect([pixels])[0] for pixels in images]
    theirs = list(map(exported.outputs, images))
    return min(task.agreement(ours, theirs) for task in detector.tasks)
