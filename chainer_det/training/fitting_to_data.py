"""Chooses the settings that a config leaves at `auto`, from the training data."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from chainer_det.data.dataset import DetectionDataset
from chainer_det.errors import UserError
from chainer_det.runtime.progress import progress

AUTO = "auto"
MAX_IMAGES_MEASURED = 2000
SMALL_BOX_SIDE = 20  # In input pixels. The input grows until 95% of the boxes reach it.
INPUT_SIDES = (384, 512)
# A run sees `factor * sqrt(images)` images, and at least this many epochs.
_LENGTHS = {"SSD": (380, 12), "FasterRCNN": (220, 8)}

logger = logging.getLogger(__name__)


def settle_auto(config: Any, dataset: Any, earlier_model: Mapping[str, Any]) -> None:
    """Replace each `auto`. An earlier run's model keeps its values, so that its weights fit."""
    model, chosen = config["model"], {}
    wanted = [key for key, value in model.items() if model.built_in and value == AUTO]
    if wanted:
        if not isinstance(dataset, DetectionDataset):
            raise UserError(f"{config.where('model', wanted[0])}: auto needs a dataset with boxes")
        if earlier_model.get("type") == model["type"]:
            model.update({key: earlier_model[key] for key in wanted if key in earlier_model})
        sizes, extents = _measure(dataset)
        (_fit_ssd if model["type"] == "SSD" else _fit_faster_rcnn)(model, sizes, extents)
        chosen = {f"model.{key}": model[key] for key in wanted}
    if config["stop"] == AUTO:
        factor, least = _LENGTHS.get(model["type"], _LENGTHS["SSD"])
        config["stop"] = [max(round(factor / math.sqrt(len(dataset))), least), "epoch"]
        chosen["stop"] = f"[{config['stop'][0]},epoch]"
    if chosen:
        logger.info("Chosen for this data: " + " ".join(f"{k}={v}" for k, v in chosen.items()))


def _measure(dataset: DetectionDataset) -> tuple[np.ndarray, np.ndarray]:
    """For each box: the height and width of its image, and its own."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, MAX_IMAGES_MEASURED).astype(int))
    sizes, extents = [], []
    for i in progress(indices.tolist(), "Measuring boxes"):
        bbox = dataset.usable_boxes(i)[0]
        sizes += [dataset.record(i).size] * len(bbox)
        extents += (bbox[:, 2:] - bbox[:, :2]).tolist()
    if not extents:
        raise UserError("data.train has no boxes to fit the model's `auto` settings to")
    return np.array(sizes, float), np.array(extents)


def _fit_ssd(model: dict[str, Any], sizes: np.ndarray, extents: np.ndarray) -> None:
    shares = extents / sizes
    native = np.median(np.sqrt(sizes.prod(axis=1)))
    _choose(model, "insize", _input_side(_small_side(shares), native))
    _fit_anchors(model, _small_side(shares * model.get("insize", 300)), 8)
    stretch = np.quantile(np.abs(np.log(shares[:, 0] / shares[:, 1])), 0.8)
    _choose(model, "aspect_ratios", [round(float(np.clip(np.exp(stretch), 1.5, 4)), 1)])


def _fit_faster_rcnn(model: dict[str, Any], sizes: np.ndarray, extents: np.ndarray) -> None:
    short, long = sizes.min(axis=1, keepdims=True), sizes.max(axis=1, keepdims=True)
    # The same number of pixels as the square input that SSD would get.
    squareness = float(np.median(np.sqrt(short / long)))
    side = _input_side(_small_side(extents / np.sqrt(short * long)), np.median(short) / squareness)
    _choose(model, "min_size", _to_stride(side * squareness))
    min_size = model.get("min_size", 800)
    _choose(model, "max_size", _to_stride(min_size * max(1.67, np.median(long / short))))
    scales = np.minimum(min_size / short, model.get("max_size", 1333) / long)
    _fit_anchors(model, _small_side(extents * scales), 4)


def _fit_anchors(model: dict[str, Any], small_side: float, default_stride: int) -> None:
    _choose(model, "min_stride", 4 if small_side < 10 else 8)
    stride = model.get("min_stride", default_stride)
    _choose(model, "anchor_size", round(float(np.clip(small_side, 1.5 * stride, 4 * stride))))


def _small_side(extents: np.ndarray) -> float:
    return float(np.quantile(np.sqrt(extents.prod(axis=1)), 0.05))


def _input_side(small_share: float, native_side: float) -> int:
    """Enlarging an image more than twice shows nothing new."""
    return _to_stride(min(np.clip(SMALL_BOX_SIDE / small_share, *INPUT_SIDES), 2 * native_side))


def _to_stride(length: float) -> int:
    return max(32 * round(float(length) / 32), 64)


def _choose(model: dict[str, Any], key: str, value: Any) -> None:
    if model.get(key) == AUTO:
        model[key] = value
