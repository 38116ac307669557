"""Chooses the settings that a config leaves at `auto`, from the training data."""

import functools
import logging
import math
import operator
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from chainer_det.builder.update import n_accumulated
from chainer_det.config.checker import check
from chainer_det.config.tree import copied, shown
from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.data.loading.sampling import Sampling
from chainer_det.data.tiles import tiles_from
from chainer_det.errors import UserError
from chainer_det.kernels.cpu.boxes import close_pairs
from chainer_det.models.auto import (
    AUTO,
    INPUT_SIDES,
    Settings,
    TrainingBoxes,
    choose,
    detection_limit,
    fit_tiles,
)
from chainer_det.models.decoding import SAME_BOX_IOU
from chainer_det.models.family import Family
from chainer_det.registry import FAMILIES, MODELS, SLOTS, family_named
from chainer_det.runtime.progress import progress
from chainer_det.schema import Config
from chainer_det.training.timing.triggers import Trigger

# Times are counted in pixels and not measured, so that a run's log and best weights repeat.
_FIRST_PIXELS = 200 * 4 * 256**2  # A ResNet-18 trains on these in about 80 s on one core.
_PREDICTION_COST = 1 / 3  # Prediction costs this share of training on the same pixels.
# Validations lie this many times their own length apart, so that all take under a tenth of a run.
_SPACING = 20
_MOST_VALIDATIONS = 8

# Two classes share boxes by accident if fewer than this share of the rarer one's are shared.
_USUAL_SHARE = 0.02

logger = logging.getLogger(__name__)


def settle_auto(
    config: Config, dataset: Dataset, earlier: Mapping[str, Any], resumes: bool
) -> tuple[Config, Sampling | None]:
    """Return the config without any `auto`, and how often the images come up in an epoch.

    `earlier` is the config of the run that is resumed, or that wrote the first weights. A resume
    keeps its values. A new run keeps only those that the shapes of the weights depend on.
    """
    config = copied(config)
    model, family = config["model"], family_named(config["model"]["type"])
    wanted = [key for key, value in model.items() if family and value == AUTO]
    chosen: list[tuple[str, ...]] = [("model", key) for key in wanted]
    chosen += [(key,) for key in ("tiles", "stop") if config.get(key) == AUTO]
    needs_boxes = [keys for keys in chosen if keys != ("stop",)]
    needs_boxes += [("tiles",)] if config.get("tiles") else []
    needs_boxes += [("data", "repeat_threshold")] if config["data"].get("repeat_threshold") else []
    sampling = None
    if needs_boxes:
        if not isinstance(dataset, DetectionDataset):
            raise UserError(f"{config.where(*needs_boxes[0])}: needs a dataset with boxes")
        source = earlier.get("model", {})
        source = source if _share_layers(source.get("type"), model["type"]) else {}
        if resumes:
            for key in (key for key in wanted if source and key != "max_detections"):
                model[key] = source.get(key)
                if key not in source:  # The run had the model's default.
                    del model[key]
                    chosen.remove(("model", key))
        if resumes and config.get("tiles") == AUTO:
            config["tiles"] = earlier.get("tiles")
        if wanted or config.get("tiles") == AUTO:
            _fit(config, family, measure_boxes(dataset), source)
        threshold = config["data"].get("repeat_threshold")
        sampling = Sampling.of(dataset, threshold, tiles_from(config.get("tiles")))
    if config.get("stop") == AUTO:
        # Any other model trains as long as the first family.
        n_epochs = (family or FAMILIES[0]).n_epochs(model, len(sampling or dataset))
        config["stop"] = [n_epochs, "epoch"]
    if chosen:
        values = (functools.reduce(operator.getitem, keys, config) for keys in chosen)
        typed = (f"{'.'.join(k)}={shown(v).replace(', ', ',')}" for k, v in zip(chosen, values))
        logger.info(f"Chosen for this data: {' '.join(typed)}")
    return config, sampling


def _share_layers(first: str | None, second: str) -> bool:
    """Return whether both name built-in models, and one is or extends the other."""
    if first not in MODELS or second not in MODELS:
        return False
    one, other = (cast(type, MODELS[name].target) for name in (first, second))
    return issubclass(one, other) or issubclass(other, one)


def _fit(config: Config, family: Family | None, boxes: TrainingBoxes, earlier: Settings) -> None:
    model = config["model"]
    if config.get("tiles") == AUTO:
        config["tiles"] = fit_tiles(boxes, family.input_side(model) if family else INPUT_SIDES[1])
    if tiles := tiles_from(config.get("tiles")):
        boxes = boxes.in_tiles(tiles.size)
    if family:
        choose(model, "max_detections", detection_limit(boxes))
        family.fit_auto(model, boxes, earlier)


def measure_boxes(dataset: DetectionDataset) -> TrainingBoxes:
    """Measure every image's boxes, since a sample could miss the most crowded or the largest."""
    sizes, usable = [], []
    for i in progress(range(len(dataset)), "Measuring boxes"):
        sizes.append(dataset.record(i).size)
        usable.append(dataset.usable_boxes(i))
    bboxes, labels = zip(*usable)
    counts = np.array([len(bbox) for bbox in bboxes])
    if not counts.any():
        raise UserError("data.train has no boxes to fit `auto` settings to")
    bbox = np.concatenate(bboxes)
    extents = (bbox[:, 2:] - bbox[:, :2]).astype(float)
    image_sizes = np.array(sizes, float).repeat(counts, 0)
    label, names = np.concatenate(labels), dataset.label_names
    # Labels may overlap a little less than the detections that they lead to.
    pairs = np.concatenate([own[close_pairs(box, own, SAME_BOX_IOU - 0.1)] for box, own in usable])
    pairs, n_shared = np.unique(np.sort(pairs), axis=0, return_counts=True)
    is_usual = n_shared >= _USUAL_SHARE * np.bincount(label)[pairs].min(axis=1)
    sharing = [(names[one], names[other]) for one, other in pairs[is_usual]]
    return TrainingBoxes(image_sizes, extents, counts.repeat(counts), label, len(dataset), sharing)


def settle_validation(config: Config, n_samples: int, valid: Dataset | None) -> Config:
    """Return the config with a trigger that fires early, and then as often as that is cheap."""
    names = [
        n for n, node in (config.get("extensions") or {}).items() if node.get("trigger") == AUTO
    ]
    if not names:
        return config
    config, family = copied(config), family_named(config["model"]["type"])
    side = family.input_side(config["model"]) if family else 256
    batch_size = config["data"]["batch_size"] * n_accumulated(config)
    step_pixels = batch_size * min(config["model"].get("window") or side, side) ** 2
    n_views = len(valid or ())
    if (tiles := tiles_from(config.get("tiles"))) and isinstance(valid, DetectionDataset):
        n_views += sum(len(tiles.windows(valid.record(i).size)) for i in range(len(valid)))
    cost = _PREDICTION_COST * n_views * side**2 / step_pixels
    match config["stop"]:
        case [amount, "iteration" | "epoch" as unit]:
            length = amount * (n_samples / batch_size if unit == "epoch" else 1)
        case _:
            length = 0
    first = min(math.ceil(_FIRST_PIXELS / step_pixels), 200)
    period = math.ceil(max(_SPACING * cost, length / _MOST_VALIDATIONS, first))
    trigger = {"type": "IntervalTrigger", "period": period, "unit": "iteration", "first": first}
    for name in names:
        node = config["extensions"][name]
        node["trigger"] = check(trigger, Trigger, SLOTS, node.place.child(node, "trigger"))
    return config
