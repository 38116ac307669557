"""Completes a config that has no run folder, with what a run would have saved."""

import logging
from pathlib import Path

from chainer_det.builder.auto import settle_auto
from chainer_det.builder.datasets import build_data
from chainer_det.config.checker import check
from chainer_det.config.tree import Origin, Place, Section, plain
from chainer_det.errors import UserError, listing
from chainer_det.inference.weights import Weights
from chainer_det.models.auto import AUTO
from chainer_det.registry import SLOTS
from chainer_det.runs.folder import JSONObject
from chainer_det.runs.provenance import READING_KEYS
from chainer_det.runtime.world import Alone
from chainer_det.schema import Config, Keys

_UNUSED = Origin("unused")

logger = logging.getLogger(__name__)


def fill_in_training_keys(tree: Section) -> None:
    """So that a config which only describes a model passes the check of a whole one."""
    for key, value in (("stop", AUTO), ("optimizer", {"type": "SGD"}), ("data", Section())):
        if not tree.get(key):
            tree.put(key, value, _UNUSED)


def complete(tree: Section, source: Path, weights: Weights) -> JSONObject:
    """Replace each `auto` in `tree`, and return the classes as `run.json` has them.

    The config's data is read only for what neither the weights nor the config itself say.
    """
    model, data = tree["model"], tree["data"]
    _take_from_run(tree, weights.stored.config if weights.stored else {})
    names = weights.label_names or data.get("classes") or weights.published_names()
    unsettled = [f"model.{key}" for key, value in model.items() if value == AUTO]
    unsettled += ["tiles"] if tree.get("tiles") == AUTO else []
    category_ids: dict[str, int | str] = {}
    if (data.get("train") or data.get("path")) and (unsettled or not names):
        config = _training_config(tree, source)
        splits = build_data(config, Alone())
        settle_auto(config, splits.datasets["train"], {}, resumes=False)
        model.update({key: config["model"][key] for key in model if model[key] == AUTO})
        tree["tiles"] = config.get("tiles")
        data.update({key: config["data"].get(key) for key in ("exif", "pixel_range")})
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
    return {"label_names": list(map(str, names or ())), "category_ids": category_ids}


def _take_from_run(tree: Section, earlier: JSONObject) -> None:
    """`earlier` is the config of the run that wrote the weights, or empty."""
    model, data = tree["model"], tree["data"]
    if earlier and earlier["model"]["type"] == model["type"]:
        chosen = [key for key, value in model.items() if value == AUTO and key in earlier["model"]]
        model.update({key: earlier["model"][key] for key in chosen})
        if tree.get("tiles") == AUTO:
            tree["tiles"] = earlier.get("tiles")
        for key in READING_KEYS:
            if data.get(key) in (None, AUTO):
                data[key] = plain(earlier["data"].get(key))


def _training_config(tree: Section, source: Path) -> Config:
    needed = Section()
    for key in ("model", "data", "tiles", "seed"):
        if key in tree:
            needed[key] = tree[key]
    needed.origins = dict(tree.origins)
    fill_in_training_keys(needed)
    section = check(needed, Keys, SLOTS, Place("", Origin(str(source))))
    config = Config()
    config.update(section, stop=[1, "epoch"])
    config.origins = section.origins
    return config
