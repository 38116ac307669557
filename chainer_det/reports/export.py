"""Writes a run as an ONNX file, and reports what 8 bits gain and cost."""

import contextlib
import itertools
import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from tabulate import tabulate

from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.tiles import Tiles
from chainer_det.errors import RunError, UserError, import_extra
from chainer_det.files import MEGABYTE
from chainer_det.inference.detector import Detector
from chainer_det.inference.export import agreement, generated_images, in_float32, in_int8
from chainer_det.inference.loading import open_detector, saved_tree
from chainer_det.inference.onnx_model import OnnxModel, is_export
from chainer_det.inference.thresholds import ThresholdSetting, require_valid
from chainer_det.models.tiled import in_tiles
from chainer_det.outputs import Outputs
from chainer_det.reports.scoring import AbsentSplit, labelled_split
from chainer_det.runtime.threads import compute_threads
from chainer_det.runtime.world import Alone
from chainer_det.structures.boxes import Size
from chainer_det.tasks.class_masks import CLASS_MASKS
from chainer_det.tasks.scoring import score_tasks

if TYPE_CHECKING:
    from onnx import ModelProto

MIN_AGREEMENT = 0.8  # Near ties in suppression may fall either way.
LARGE_LOSS = 0.02  # A warning follows if 8 bits lower a score by more than this.
_N_TIMED = 12

Figures = dict[str, dict[str, float | None]]  # By precision, and then by the figure's title.

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export(os.PathLike[str]):
    """A written export. It stands for its file wherever a path is expected."""

    path: Path
    summary: str
    figures: Figures  # Empty without `int8`.

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


def export(
    run: Path,
    out: Path,
    weights: str | Path = "last",
    threshold: ThresholdSetting = None,
    int8: bool = False,
    size: int | Size | None = None,
    insize: int | Size | None = None,
    image: Path | None = None,
    overrides: Sequence[str] = (),
) -> Export:
    """Writes `out`, but only if ONNX Runtime gives the run's answers in float32."""
    import_extra("onnxruntime", "onnx")
    require_valid(threshold, "--threshold")
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out {out}: the name must end in .onnx")
    if is_export(run) or is_export(weights):
        raise UserError("an ONNX file cannot be exported again; give the run that it came from")
    outputs, overrides = Outputs("export"), [*overrides, "device=cpu"]
    outputs.claim(out)
    detector = open_detector(run, saved_tree(run, overrides), weights, Alone(), insize)
    in_force, n_threads = detector.thresholds.in_force(threshold), compute_threads(Alone())
    size = (size, size) if isinstance(size, int) else size
    model = in_float32(detector, out, in_force, size)
    images = [*generated_images(), *([detector.read_pixels(image)] if image else [])]
    images = [cv2.resize(pixels, size[::-1]) for pixels in images] if size else images
    share = agreement(detector, OnnxModel(model, n_threads), images)
    if share < MIN_AGREEMENT:
        raise RunError(
            f"{out} was not written: ONNX Runtime finds only {share:.0%} of our detections. "
            "Does the backbone compute on bare arrays, or depend on the image's size?"
        )
    checked = f"On {len(images)} images, ONNX Runtime finds {share:.0%} of our best detections."
    figures: Figures = {}
    if int8:
        data = _data(run, overrides, detector)
        first, *_ = data
        models = {"float32": model, "int8": in_int8(model, data[first])}
        figures, model = _compare(models, data[first], data.get("valid"), n_threads), models["int8"]
        scored = (
            "Scores are of data.valid" if "valid" in data else "There is no data.valid to score"
        )
        checked = (
            f"It was calibrated on data.{first}. {scored}; times are for {n_threads} thread(s)."
        )
    outputs.write(out, model.SerializeToString())
    written = f"Wrote {out} ({out.stat().st_size / MEGABYTE:.1f} MB)."
    sentences = [f"{written} {in_force.describe(detector.label_names)} {checked}"]
    if figures:
        sentences.insert(0, _table(figures))
    if CLASS_MASKS in detector.tasks:
        sentences.append("The output `mask` holds each pixel's class.")
    if detector.tiles:
        sentences.append(_how_to_tile(detector.tiles))
    return Export(out, "\n".join(sentences), figures)


def _data(run: Path, overrides: Sequence[str], detector: Detector) -> dict[str, DetectionDataset]:
    """Returns the training data and then the validation data, or the one that exists."""
    data = {}
    for split in ("train", "valid"):
        with contextlib.suppress(AbsentSplit):
            data[split] = labelled_split(run, overrides, split, detector)
    if not data:
        raise UserError(f"--int8 calibrates on images, and {run} names none; add data=PATH")
    return data


def _compare(
    models: Mapping[str, "ModelProto"],
    examples: DetectionDataset,
    valid: DetectionDataset | None,
    n_threads: int,
) -> Figures:
    """Measures the size, the time and the validation scores of each model, with any tiles."""
    runners = {name: OnnxModel(model, n_threads) for name, model in models.items()}
    detectors = {name: in_tiles(own, own.metadata.tiles).detect for name, own in runners.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    # The models take turns, so that other work on the machine slows both alike.
    for i in itertools.islice(itertools.cycle(range(len(examples))), _N_TIMED):
        pixels = examples.pixels(i)
        for name, detect in detectors.items():
            start = time.perf_counter()
            detect([pixels])
            seconds[name].append(time.perf_counter() - start)
    figures: Figures = {}
    for name, runner in runners.items():
        figures[name] = {
            "MB": models[name].ByteSize() / MEGABYTE,
            "seconds an image": float(np.median(seconds[name])),
            "speed": float(np.median(np.divide(seconds["float32"], seconds[name]))),
        }
        runner.use_preset("evaluate")
        scored = score_tasks(runner.tasks, detectors[name], valid, Alone()).results if valid else {}
        for task, results in scored.items():
            scores = results.scores()
            figures[name] |= {title: scores.get(key) for key, title in task.titles.items()}
            for title in task.titles.values():
                loss = (figures["float32"][title] or 0) - (figures[name][title] or 0)
                if loss > LARGE_LOSS:
                    logger.warning(f"{name} lowers {title} by {loss:.3f}. Consider float32.")
    return figures


def _table(figures: Figures) -> str:
    rows = [[name, *own.values()] for name, own in figures.items()]
    return tabulate(rows, ["", *figures["int8"]], "plain", floatfmt=".3f", missingval="-")


def _how_to_tile(tiles: Tiles) -> str:
    return (
        "This run searches in tiles. `predict`, `eval` and `load_detector` do that with the file, "
        "which by itself searches one tile. In another program, cut a larger image into squares of "
        f"{tiles.size} pixels that overlap by {tiles.shared} or more, and add each one's corner to "
        "its boxes. Drop the boxes that touch an edge between tiles. Add those of the whole image "
        f"that are longer than {tiles.shared} pixels, and suppress each class at an IoU of 0.5."
    )
