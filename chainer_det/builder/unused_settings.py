"""Refuses the settings of a new run that nothing in it would use."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from chainer_det.builder.context import Context
from chainer_det.config.components import Component, components_in, parameters_of
from chainer_det.config.tree import Origin, Place, Section, origin_of, shown
from chainer_det.data.masks.label_maps import with_masks
from chainer_det.errors import UserError
from chainer_det.models.detector_model import DetectorModel, tasks_of
from chainer_det.schema import Config, is_saved_config
from chainer_det.tasks.boxes import BOXES
from chainer_det.tasks.class_masks import CLASS_MASKS
from chainer_det.training.timing.schedules import Schedule
from chainer_det.training.timing.stopping import Stop

# Yields each setting, why it has no effect, and where the cause of that was written.
Unused = Iterator[tuple[Place, str, Origin]]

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
    """Raises one error for all unused settings. A resume is not checked, so any run can go on."""
    found = [
        *_of_data(config, context),
        *_of_model(config, context),
        *_of_loss(config, context),
        *_of_rules_and_scores(config),
    ]
    problems = [
        f"{place}: has no effect, because {reason}; remove it"
        for place, reason, cause in found
        # An inherited value gives way to a later choice, and a saved config may hold such values.
        if place.origin.layer >= cause.layer and not _is_saved(place.origin)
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


def _is_saved(origin: Origin) -> bool:
    return bool(origin.line) and is_saved_config(Path(origin.source))


def _latest(node: Section, *keys: str) -> Origin:
    """Return where the last of the node's type and these keys was written."""
    origins = (origin_of(node, key) for key in ("type", *keys))
    return max(origins, key=lambda origin: origin.layer)


def _given(node: Component | None, keys: Iterable[str], reason: str, cause: Origin) -> Unused:
    """Yield those of `keys` that a built-in component is given and that are not switched off."""
    if node and node.built_in:
        for key in keys:
            if node.get(key) is not None and node[key] is not False:
                yield node.place.child(node, key), reason, cause


def _model_choice(config: Config) -> Origin:
    return _latest(config["model"], "detection", "segmentation")


def _has_own_code(config: Config) -> bool:
    """Return whether the user's own code takes part, which may make or use masks in any way."""
    nodes = [config[key] for key in ("model", "train_chain", "updater") if config.get(key)]
    nodes += [*(config.get("extensions") or {}).values(), *(config["data"].get("augment") or ())]
    return not all(node.built_in for node in nodes)


def _of_data(config: Config, context: Context) -> Unused:
    may_use_masks = CLASS_MASKS in tasks_of(context.model) or _has_own_code(config)
    for node in components_in(config["data"]):
        if not may_use_masks:
            reason = f"this {config['model']['type']} predicts no masks"
            yield from _given(node, ["masks"], reason, _model_choice(config))
        if node.built_in and not _has_own_code(config):
            reason = "the model's task decides which fields are read"
            yield from _given(node, ["fields"], reason, _model_choice(config))
        if not node.get("masks"):
            yield from _given(node, ["mask_classes"], "`masks` is not set", _latest(node, "masks"))


def _of_model(config: Config, context: Context) -> Unused:
    model, node, threshold = context.model, config["model"], config.get("threshold")
    tasks, cause = tasks_of(model), _model_choice(config)
    only_segments = tasks == (CLASS_MASKS,)
    if threshold is not None and (only_segments or not tasks):
        yield config.where("threshold"), "the model predicts no boxes", cause
    elif threshold == "best" and BOXES not in tasks:
        yield (
            config.where("threshold"),
            "`best` is found from boxes, and a classifier has none",
            cause,
        )
    if only_segments:
        yield from _given(node, _BOX_OPTIONS, "model.detection is false", cause)
    elif node.get("sizes"):
        yield from _given(
            node, ["anchor_size"], "model.sizes gives the anchors' sizes", _latest(node, "sizes")
        )
    if config.get("task") != "keypoints":
        yield from _given(node, ["keypoints"], "`task` is not keypoints", origin_of(config, "task"))
    if node.get("segmentation") is False:
        yield from _given(node, ["mask_channels"], "model.segmentation is false", cause)


def _of_loss(config: Config, context: Context) -> Unused:
    if not (node := config.get("train_chain")):
        return
    tasks = tasks_of(context.model)
    if tasks == (BOXES,):
        yield from _given(node, ["shape_weight"], "`task` is boxes", origin_of(config, "task"))
    if tasks == (CLASS_MASKS,):
        yield from _given(
            node, _BOX_LOSS_OPTIONS, "model.detection is false", _model_choice(config)
        )
    elif node.get("matching") == "adaptive":
        yield from _given(
            node,
            ["iou_thresh"],
            "`matching: adaptive` chooses its own thresholds",
            _latest(node, "matching"),
        )
    weighting = node.get("weighting", "fixed")
    if len(tasks) == 1:
        yield from _given(
            node,
            ["weighting", "split", "period"],
            "the model has only one task",
            _model_choice(config),
        )
    elif weighting != "dynamic":
        unused = ["period", "split"] if weighting == "learned" else ["period"]
        yield from _given(node, unused, f"`weighting` is {weighting}", _latest(node, "weighting"))


def _of_rules_and_scores(config: Config) -> Unused:
    for name, rule in (config.get("parameters") or {}).items():
        if all(value is None for key, value in rule.items() if key != "match"):
            reason = "it sets nothing for the parameters it matches"
            cause = _latest(rule, *rule)
            yield Place(f"parameters.{name}", origin_of(rule, "match")), reason, cause
    for node in (config.get("extensions") or {}).values():
        if node["type"] == "ScoreEvaluator":
            scores = node.get("scores", ["accuracy"])
            for key, users in (("k", {"top_k"}), ("average", {"f1", "roc_auc", "pr_auc"})):
                if not users.intersection(scores):
                    yield from _given(
                        node, [key], f"`scores` is {shown(scores)}", _latest(node, "scores")
                    )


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
