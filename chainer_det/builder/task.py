"""Applies the config's `task`: what the readers keep, and what the model takes from the data."""

import logging
from collections.abc import Mapping
from typing import Any

from chainer_det.config.tree import Place, copied, plain
from chainer_det.data.dataset import Dataset
from chainer_det.errors import UserError, listing
from chainer_det.registry import FAMILIES, family_named
from chainer_det.schema import Config
from chainer_det.tasks.base import Task
from chainer_det.tasks.boxes import Boxes
from chainer_det.tasks.class_masks import ClassMasks
from chainer_det.tasks.keypoints import KeypointTask
from chainer_det.tasks.shapes import ShapeTask

_OF_SHAPES = [task for family in FAMILIES for task in family.tasks if issubclass(task, ShapeTask)]

logger = logging.getLogger(__name__)


def chosen_task(config: Mapping[str, Any]) -> type[Task]:
    """Returns the config's task, and refuses one that the model has no head for."""
    model, name = config.get("model", {}), config.get("task") or Boxes.name
    family = family_named(model.get("type"))
    if family and model.get("task"):
        raise UserError(f"{model.place.child(model, 'task')}: set `task` at the config's top level")
    task = next((task for task in _OF_SHAPES if task.name == name), Boxes)
    if model and task is not Boxes and not (family and task in family.tasks):
        raise UserError(
            f"{Place().child(config, 'task')}: {model.get('type')} has no head for {name}; "
            "the recipe `finetune` has"
        )
    return task


def settle_task(config: Config, train: Dataset) -> Config:
    """Adds the data's keypoints to the config, or suggests a task for labels that go unused."""
    config, task = copied(config), chosen_task(config)
    model, family = config["model"], family_named(config["model"]["type"])
    if task is KeypointTask:
        points = getattr(train, "fields", {}).get("keypoints")
        if points is None or not points.names:
            raise KeypointTask.missing("data.train")
        own = {"names": list(points.names), "flip_idx": list(points.mirrored or ()) or None}
        model["keypoints"] = plain(model.get("keypoints") or {}) | own
        if not points.can_mirror:
            logger.info(
                f"Images are not flipped, since it is unknown which of the keypoints "
                f"{listing(points.names, 5)} a mirror swaps. Name them left_X and right_X, or "
                "give `flip_idx` in a YOLO description."
            )
    elif not config.get("task") and family and Boxes in family.tasks:
        fields = getattr(train, "available_fields", ())
        richer = [other for other in _OF_SHAPES if other.fields[0] in fields]
        if richer and ClassMasks not in family.tasks:
            recipe = "" if richer[0] in family.tasks else " with the recipe `finetune`"
            logger.info(
                f"The data also has {richer[0].noun}, which task={richer[0].name} would "
                f"learn{recipe}. This run learns upright boxes."
            )
    return config
