"""Builds the datasets that a config names, and settles the rules they are read by."""

from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from chainer_det.builder.task import chosen_task
from chainer_det.config.components import POSITIONAL, Component, components_in, instantiate
from chainer_det.config.tree import copied
from chainer_det.data.annotated import AnnotatedImages
from chainer_det.data.images import ImageRule
from chainer_det.data.pixel_range import PixelRange, choose_range
from chainer_det.data.separation import Guard
from chainer_det.data.splits import SPLITS, Source, Splits, combine
from chainer_det.data.validation.image_checks import report_lost_content
from chainer_det.data.validation.problems import OWN_KEY, Problems
from chainer_det.errors import UserError
from chainer_det.registry import family_named
from chainer_det.runtime.streams import seed_global_generators, stream
from chainer_det.runtime.world import Communicator, all_gather
from chainer_det.tasks.class_masks import ClassMasks
from chainer_det.training.evaluators.predictions import SemanticSegmentationEvaluator

_SHARED_OPTIONS = ("skip_bad_images", "inverted_boxes", "repeated_boxes")

# Lists each split's datasets of image files, with the config's node that describes each.
Readers = Mapping[str, Sequence[tuple[Component, AnnotatedImages]]]


def build_data(
    config: Mapping[str, Any],
    comm: Communicator,
    label_names: Sequence[str] | None = None,
    guard: Guard | None = None,
) -> Splits:
    """Builds each split. The result's `settings` are the config's `data` as a run saves it."""
    data = copied(config["data"])
    rule = _requested_rule(data)
    defaults = {"comm": comm, "fields": list(chosen_task(config).fields), **vars(rule)}
    defaults |= {key: data[key] for key in _SHARED_OPTIONS if data.get(key) is not None}
    sources: dict[str, list[Source]] = {}
    errors = []
    for name in filter(data.get, SPLITS):
        seed_global_generators(stream(config["seed"], f"dataset {name}"))
        for node in _nodes(data[name]):
            try:
                sources.setdefault(name, []).append(instantiate(node, defaults))
            except UserError as error:
                errors.append((error, str(error).replace(OWN_KEY, node.place.key)))
    if errors:
        raise UserError("\n".join(message for _, message in errors)) from errors[0][0]
    splits = combine(
        sources,
        data.get("classes"),
        data.get("rename"),
        label_names,
        data["as_is"],
        bool(data.get("merge_listed_spellings")),
        _uses_masks(config),
        guard or Guard(overlap=data.get("overlap") or "drop_from_train"),
        comm,
    )
    splits.label_names = splits.label_names or _evaluators_names(config)
    readers = {
        name: [(n, p) for n, p in zip(_nodes(data[name]), parts) if isinstance(p, AnnotatedImages)]
        for name, parts in sources.items()
    }
    rule = _settle_rule(rule, readers)
    _save_rule(rule, readers, data)
    splits.settings = data
    for name in splits.problems.keys() & readers.keys():
        problems = Problems()
        for _, reader in readers[name]:
            report_lost_content(reader.levels(), reader.image_rule.pixel_range, problems)
        splits.problems[name] += problems
    lengths = all_gather(comm, [len(dataset) for dataset in splits.datasets.values()])
    if any(other != lengths[0] for other in lengths):
        raise UserError(f"the ranks see different data: their numbers of images are {lengths}")
    return splits


def saved_image_rule(data: Mapping[str, Any]) -> ImageRule:
    """Return the rule by which a run read its images, from the `data` of its saved config."""
    nodes = (node for node in _nodes(data.get("train") or []) if isinstance(node, dict))
    exif = data.get("exif") or next((node.get("exif") for node in nodes), None)
    return _requested_rule({**data, "exif": exif})


def _evaluators_names(config: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the classes that a legacy config gives only to its evaluator, by default VOC's."""
    architecture = next(iter(config.get("model", {}).get(POSITIONAL, ())), None)
    n_classes = architecture.get("n_classes") if isinstance(architecture, dict) else None
    for node in (config.get("extensions") or {}).values():
        names = node.get("label_names")
        if isinstance(names, list) and n_classes in (None, len(names)):
            return tuple(map(str, names))
    return ()


def _uses_masks(config: Mapping[str, Any]) -> bool:
    family = family_named(config.get("model", {}).get("type"))
    evaluators = (node.entry.target for node in components_in(config.get("extensions")))
    has_head = family is not None and ClassMasks in family.tasks
    return has_head or SemanticSegmentationEvaluator in evaluators


def _nodes(value: Component | list[Component]) -> list[Component]:
    return value if isinstance(value, list) else [value]


def _requested_rule(data: Mapping[str, Any]) -> ImageRule:
    pixel_range: PixelRange = data.get("pixel_range") or "auto"
    if pixel_range == "auto" and data.get("as_is"):  # Such data is not looked into.
        pixel_range = "high_byte"
    given = {key: data[key] for key in ("exif", "alpha", "always_turn_tiff") if data.get(key)}
    return ImageRule(pixel_range=pixel_range, **given)


def _settle_rule(requested: ImageRule, readers: Readers) -> ImageRule:
    """Choose one range for all datasets that ask for `auto`. Returns the rule for prediction."""
    every = (reader for pairs in readers.values() for _, reader in pairs)
    undecided = [reader for reader in every if reader.image_rule.pixel_range == "auto"]
    chosen = choose_range([pair for reader in undecided for pair in reader.deep_extremes()])
    for reader in undecided:
        reader.use_pixel_range(chosen)
    pixel_range = chosen if requested.pixel_range == "auto" else requested.pixel_range
    if not readers.get("train"):
        return replace(requested, pixel_range=pixel_range)
    first = readers["train"][0][1].image_rule
    return replace(requested, exif=first.exif, pixel_range=first.pixel_range)


def _save_rule(rule: ImageRule, readers: Readers, data: MutableMapping[str, Any]) -> None:
    """Edit `data` so that building it again reads every dataset in the same way."""
    for key in ("exif", "pixel_range"):
        data[key] = _as_config_value(getattr(rule, key))
        for node, reader in (pair for pairs in readers.values() for pair in pairs):
            own = _as_config_value(getattr(reader.image_rule, key))
            if node.built_in and (key in node or own != data[key]):
                node[key] = own


def _as_config_value(value: str | Sequence[float]) -> str | list[float]:
    return value if isinstance(value, str) else list(value)
