"""Refuses the settings of a new run that nothing in it would use."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from chainer_det.builder.context import Context
from chainer_det.config.components import Component, components_in, parameters_of
from chainer_det.config.inheritance import bundled_configs
from chainer_det.config.tree import Origin, Place, shown
from chainer_det.data.masks.label_maps import with_masks
from chainer_det.errors import UserError
from chainer_det.models.detector_model import DetectorModel, tasks_of
from chainer_det.schema import Config, is_saved_config
from chainer_det.tasks.boxes import BOXES
from chainer_det.tasks.class_masks import CLASS_MASKS
from chainer_det.training.timing.schedules import Schedule
from chainer_det.training.timing.stopping import Stop

Unused = Iterator[tuple[Place, str]]  # Each setting, and why it has no effect.

_BOX_OPTIONS = [
    "min_stride",
    "extra_channels",
    "sizes",
    "aspect_ratios",
    "anchor_size",
    "pyramid_channels",
    "nms_thresh",
    "vote_thresh",
    "max_detections",
]
_BOX_LOSS_OPTIONS = ("alpha", "k", "iou_thresh", "matching", "box_loss")
_MOMENTS = ("trigger", "call_on", "after", "until", "cycle", "length", "offset")

logger = logging.getLogger(__name__)


def refuse_unused(config: Config, context: Context, stop: Stop) -> None:
    """Raises one error that names them all. A resume is not checked, so every run can go on."""
    found = [
        *_of_data(config, context),
        *_of_model(config, context),
        *_of_loss(config.get("train_chain"), context),
        *_of_rules_and_scores(config),
    ]
    problems = [
        f"{place}: has no effect, because {reason}; remove it"
        for place, reason in found
        if _is_users_choice(place.origin)
    ]
    if not stop.has_end and (places := list(_counted_from_end(config))):
        problems.append(
            f"{config.where('stop')}: this trigger does not say how long the run is, which "
            f"{', '.join(places)} must know. Give those in iterations or epochs from the start, "
            "or stop with [N, epoch], an EarlyStoppingTrigger or a TimeTrigger."
        )
    model, train = context.model, context.datasets["train"]
    has_mask_head = isinstance(model, DetectorModel) and CLASS_MASKS in model.tasks
    if has_mask_head and not with_masks(train):
        cause = (
            f"{config.where('model')}: its mask head would learn nothing, because data.train has "
            "no masks. Set `masks` in that dataset, or set model.segmentation=false."
        )
        # The weights may hold a trained head, and the user's augmentation may make masks.
        if config.get("weights") or _has_own_code(config):
            logger.warning(cause)
        else:
            problems.append(cause)
    if problems:
        raise UserError("\n".join(problems))


def _is_users_choice(origin: Origin) -> bool:
    """A recipe's values are defaults for any use of it, and a run's saved config repeats them."""
    file = Path(origin.source)
    return file not in bundled_configs().values() and not (origin.line and is_saved_config(file))


def _given(node: Component | None, keys: Iterable[str], reason: str) -> Unused:
    """Yields those of `keys` that a built-in component is given and that are not switched off."""
    if node and node.built_in:
        for key in keys:
            if node.get(key) is not None and node[key] is not False:
                yield node.place.child(node, key), reason


def _has_own_code(config: Config) -> bool:
    """The user's own code may make masks, or use them in any way."""
    nodes = [config[key] for key in ("model", "train_chain", "updater") if config.get(key)]
    nodes += [*(config.get("extensions") or {}).values(), *(config["data"].get("augment") or ())]
    return not all(node.built_in for node in nodes)


def _of_data(config: Config, context: Context) -> Unused:
    may_use_masks = CLASS_MASKS in tasks_of(context.model) or _has_own_code(config)
    for node in components_in(config["data"]):
        if not may_use_masks:
            yield from _given(node, ["masks"], f"this {config['model']['type']} predicts no masks")
        if node.built_in and not _has_own_code(config):
            yield from _given(node, ["fields"], "the model's task decides which fields are read")
        if not node.get("masks"):
            yield from _given(node, ["mask_classes"], "`masks` is not set")


def _of_model(config: Config, context: Context) -> Unused:
    model, node, threshold = context.model, config["model"], config.get("threshold")
    tasks = tasks_of(model)
    only_segments = tasks == (CLASS_MASKS,)
    if threshold is not None and (only_segments or not tasks):
        yield config.where("threshold"), "the model predicts no boxes"
    elif threshold == "best" and BOXES not in tasks:
        yield config.where("threshold"), "`best` is found from boxes, and a classifier has none"
    if only_segments:
        yield from _given(node, _BOX_OPTIONS, "model.detection is false")
    elif node.get("sizes"):
        yield from _given(node, ["anchor_size"], "model.sizes gives the anchors' sizes")
    if node.get("segmentation") is False:
        yield from _given(node, ["mask_channels"], "model.segmentation is false")


def _of_loss(node: Component | None, context: Context) -> Unused:
    if not node:
        return
    tasks = tasks_of(context.model)
    if tasks == (CLASS_MASKS,):
        yield from _given(node, _BOX_LOSS_OPTIONS, "model.detection is false")
    elif node.get("matching") == "adaptive":
        yield from _given(node, ["iou_thresh"], "`matching: adaptive` chooses its own thresholds")
    weighting = node.get("weighting", "fixed")
    if len(tasks) == 1:
        yield from _given(node, ["weighting", "split", "period"], "the model has only one task")
    elif weighting != "dynamic":
        unused = ["period", "split"] if weighting == "learned" else ["period"]
        yield from _given(node, unused, f"`weighting` is {weighting}")


def _of_rules_and_scores(config: Config) -> Unused:
    for name, rule in (config.get("parameters") or {}).items():
        if all(value is None for key, value in rule.items() if key != "match"):
            yield config.where("parameters", name), "it sets nothing for the parameters it matches"
    for node in (config.get("extensions") or {}).values():
        if node["type"] == "ScoreEvaluator":
            scores = node.get("scores", ["accuracy"])
            for key, users in (("k", {"top_k"}), ("average", {"f1", "roc_auc", "pr_auc"})):
                if not users.intersection(scores):
                    yield from _given(node, [key], f"`scores` is {shown(scores)}")


def _counted_from_end(config: Config) -> Iterator[str]:
    """Yields the keys of the times that are a share of the run, or count back from its end."""
    nodes: dict[str, Mapping[str, Any]] = {
        f"parameters.{name}": rule for name, rule in (config.get("parameters") or {}).items()
    }
    for node in components_in([config["data"].get("augment"), config.get("extensions")]):
        nodes[node.place.key] = node
        target = node.entry.target
        if isinstance(target, type) and issubclass(target, Schedule) and node.takes("until"):
            nodes[node.place.key] = {"until": parameters_of(target)["until"].default, **node}
    for name, settings in nodes.items():
        if settings.get("unit") == "run":
            yield name
        for key in _MOMENTS:
            match settings.get(key):
                case [1, "run"] if key == "trigger":
                    pass  # Evaluators, plots and snapshots run at the end of any run.
                case [int() | float() as amount, str(unit)] if unit == "run" or amount < 0:
                    yield f"{name}.{key}"
