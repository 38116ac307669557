"""Completes a config that has no run folder, with what a run would have saved."""

import logging
from pathlib import Path

from chainer_det.builder.auto import settle_auto
from chainer_det.builder.datasets import build_data
from chainer_det.config.tree import Section, copied, plain
from chainer_det.data.separation import Guard
from chainer_det.errors import UserError, listing
from chainer_det.inference.weights import Weights
from chainer_det.models.auto import AUTO
from chainer_det.runs.folder import JSONObject
from chainer_det.runs.provenance import READING_KEYS
from chainer_det.runtime.world import Alone
from chainer_det.schema import KeysToScore, checked

logger = logging.getLogger(__name__)


def completed(tree: Section, source: Path, weights: Weights) -> tuple[Section, JSONObject]:
    """Return `tree` without any `auto`, and the classes as `run.json` has them.

    The config's data is read only for what neither the weights nor the config itself say.
    """
    tree = copied(tree)
    model, data = tree["model"], tree["data"]
    _take_from_run(tree, weights.stored.config if weights.stored else {})
    names = weights.label_names or data.get("classes") or weights.published_names()
    unsettled = [f"model.{key}" for key, value in model.items() if value == AUTO]
    unsettled += ["tiles"] if tree.get("tiles") == AUTO else []
    category_ids: dict[str, int | str] = {}
    if (data.get("train") or data.get("path")) and (unsettled or not names):
        needed = copied(tree)
        for key in tree.keys() - {"model", "data", "tiles", "seed"}:
            del needed[key]
        config = checked(needed, KeysToScore, source)
        splits = build_data(config, Alone(), guard=Guard(trains=False))
        config, _ = settle_auto(config, splits.datasets["train"], {}, resumes=False)
        model.update({key: config["model"][key] for key in model if model[key] == AUTO})
        tree["tiles"] = config.get("tiles")
        data.update({key: splits.settings[key] for key in ("exif", "pixel_range")})
        names = names or splits.label_names
        category_ids = getattr(splits.datasets["train"], "category_ids", {})
    elif unsettled:
        raise UserError(
            f"{source} leaves {listing(unsettled, 10)} at `auto`, and has no data to fit them to. "
            "Give the values that the weights were trained with, as in their run's config.yaml."
        )
    if not names and isinstance(n_classes := model.get("n_fg_class"), int):
        logger.warning(f"{source} has no data.classes, so the classes are named by number.")
        names = range(n_classes)
    return tree, {"label_names": list(map(str, names or ())), "category_ids": category_ids}


def _take_from_run(tree: Section, earlier: JSONObject) -> None:
    """Fill in `tree` from `earlier`, the config of the run that wrote the weights, if any."""
    model, data = tree["model"], tree["data"]
    if earlier and earlier["model"]["type"] == model["type"]:
        for key in [key for key, value in model.items() if value == AUTO]:
            del model[key]  # If the run did not set it, it had the model's default.
            model.update({key: earlier["model"][key]} if key in earlier["model"] else {})
        if earlier.get("task") and not tree.get("task"):
            tree["task"] = earlier["task"]
        if points := earlier["model"].get("keypoints"):
            sigmas = (model.get("keypoints") or {}).get("sigmas")
            model["keypoints"] = plain(points) | ({"sigmas": sigmas} if sigmas else {})
        if tree.get("tiles") == AUTO:
            tree["tiles"] = earlier.get("tiles")
        for key in READING_KEYS:
            if data.get(key) in (None, AUTO):
                data[key] = plain(earlier["data"].get(key))
