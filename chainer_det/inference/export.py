"""Exports a run to ONNX. The file is written only if ONNX Runtime gives the same detections."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from chainer_det.data import Shapes
from chainer_det.data.images import to_chw
from chainer_det.data.tiles import Tiles
from chainer_det.errors import RunError, UserError, import_extra
from chainer_det.inference.detector import Detector
from chainer_det.inference.loading import open_detector, saved_tree
from chainer_det.inference.onnx_model import INPUT, build_onnx
from chainer_det.inference.thresholds import ThresholdSetting, require_valid
from chainer_det.onnx.boxes import SCORE_THRESH
from chainer_det.outputs import Outputs
from chainer_det.runtime.world import Alone
from chainer_det.structures.boxes import Size
from chainer_det.tasks.class_masks import CLASS_MASKS

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnxruntime import InferenceSession

EXPORT_FORMAT = 1
_ANY_IMAGE = "float32 (3, height, width), RGB, 0 to 255, any size"
MIN_AGREEMENT = 0.8  # Near ties in suppression may fall either way.


def export(
    run: Path,
    weights: str,
    out: Path,
    requested: ThresholdSetting,
    image: Path | None,
    insize: int | Size | None = None,
    size: Size | None = None,
) -> str:
    """Returns what to tell the user."""
    runtime = import_extra("onnxruntime", "onnx")
    require_valid(requested, "--threshold")
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out {out}: the name must end in .onnx")
    outputs = Outputs("export")
    outputs.claim(out)
    tree = saved_tree(run, ["device=cpu"])
    detector = open_detector(run, tree, weights, Alone(), insize)
    detector.use_preset("evaluate")
    with detector.computing():
        model = build_onnx(detector.model, size)
    threshold = detector.thresholds.in_force(requested)
    images = [*_generated_images(), *([detector.read_pixels(image)] if image else [])]
    images = [cv2.resize(pixels, size[::-1]) for pixels in images] if size else images
    _set_threshold(model, 0)  # So that there is something to compare on any image.
    agreement = _agreement(detector, runtime.InferenceSession(model.SerializeToString()), images)
    if agreement < MIN_AGREEMENT:
        raise RunError(
            f"{out} was not written: ONNX Runtime finds only {agreement:.0%} of our detections. "
            "Does the backbone compute on bare arrays, or depend on the image's size?"
        )
    _set_threshold(model, threshold.value)
    metadata = {
        "label_names": json.dumps(detector.label_names, ensure_ascii=False),
        "format_version": str(EXPORT_FORMAT),
        "image": f"float32 (3, {size[0]}, {size[1]}), RGB, 0 to 255" if size else _ANY_IMAGE,
    }
    if any(output.name == "boxes" for output in model.graph.output):
        metadata["boxes"] = "y_min, x_min, y_max, x_max in the image's pixels"
    if tiles := detector.tiles:
        metadata["tiles"] = json.dumps({"size": tiles.size, "overlap": tiles.shared})
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    outputs.write(out, model.SerializeToString())
    summary = (
        f"Wrote {out} ({out.stat().st_size / 2**20:.1f} MB). {threshold} "
        f"On {len(images)} images, ONNX Runtime finds {agreement:.0%} of our best detections."
    )
    if CLASS_MASKS in detector.tasks:
        summary += " The output `mask` holds each pixel's class."
    return f"{summary}\n{_how_to_tile(tiles)}" if tiles else summary


def _how_to_tile(tiles: Tiles) -> str:
    return (
        f"This run searches in tiles, and the file does one. Cut a larger image into squares of "
        f"{tiles.size} pixels that overlap by {tiles.shared} or more, and add each one's corner to "
        "its boxes. Drop the boxes that touch an edge between tiles. Add those of the whole image "
        f"that are longer than {tiles.shared} pixels, and suppress each class at an IoU of 0.5."
    )


def _generated_images() -> list[np.ndarray]:
    shapes = Shapes("export", 2, 256)
    return [cv2.resize(shapes.pixels(i), size) for i, size in enumerate(((333, 250), (210, 290)))]


def _set_threshold(model: "ModelProto", value: float) -> None:
    for constant in model.graph.initializer:
        if constant.name == SCORE_THRESH:  # A model that only segments has none.
            constant.raw_data = np.array([value], "<f4").tobytes()


def _agreement(detector: Detector, session: "InferenceSession", images: list[np.ndarray]) -> float:
    """Returns the share of our answers that the export repeats, for the task with the lowest."""
    detector.score_thresh, names = 0, [output.name for output in session.get_outputs()]
    ours, theirs = [], []
    for pixels in images:
        with detector.computing():
            ours += detector.model.detect([pixels])
        outputs = session.run(None, {INPUT: np.ascontiguousarray(to_chw(pixels))})
        theirs.append(dict(zip(names, outputs)))
    return min(task.agreement(ours, theirs) for task in detector.tasks)
