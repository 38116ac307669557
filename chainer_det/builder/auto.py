"""Chooses the settings that a config leaves at `auto`, from the training data."""

import functools
import logging
import operator
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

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
from chainer_det.registry import FAMILIES, MODELS, family_named
from chainer_det.runtime.progress import progress
from chainer_det.schema import Config

# Of the rarer class's boxes. Two classes that share fewer are taken to do so by accident.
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
    """Whether both are types of built-in models, and one is or extends the other."""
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
    """Every image is measured, since a sample could miss the most crowded or the largest."""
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
