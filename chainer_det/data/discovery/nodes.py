"""Replaces the paths in a config's `data` by the dataset nodes that read them."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

from chainer_det.config.checker import check
from chainer_det.config.inheritance import DATASET_KEYS, PATH, is_path, is_paths, with_path
from chainer_det.config.tree import IN_CODE, Items, Origin, Place, Section, Value, copied, origin_of
from chainer_det.config.yaml_text import dump_inline
from chainer_det.data.discovery.choices import Accounts, Choice, Overrides, question
from chainer_det.data.discovery.folders import WHOLE, Export, Node
from chainer_det.data.discovery.inventory import AnyNode
from chainer_det.data.discovery.layouts import find_exports, why_no_export
from chainer_det.errors import UserError, nearest

Options = Mapping[str, Mapping[str, object]]  # By split.

_HOLDOUT = [{"type": "Holdout"}]
_SEVERAL_READINGS = "can be read in more than one way"

logger = logging.getLogger(__package__)


def spell_out_for_training(data: object, place: Place) -> object:
    """Like `spell_out`, but requires training data. The checker reports a misspelt key."""
    if isinstance(data, dict) and not any(nearest(key, ["train", PATH]) for key in data):
        raise UserError(
            f"{place}: the key `train` is missing. Point at your images and annotations: data=PATH"
        )
    return spell_out(data, place, trains=True)


def spell_out(data: object, place: Place, trains: bool = False) -> object:
    """Returns a copy of the config's `data` without `path`, whose datasets all have a `type`."""
    if is_paths(data):
        data = with_path(data, place.origin)
    if not isinstance(data, dict):
        return data
    spelt = _section(data, place.origin)
    for split in DATASET_KEYS:
        if split in data:
            spelt[split] = _spell_dataset(data[split], split, place.child(data, split))
    if spelt.pop(PATH, None) is not None:
        add = _add_joined_splits if isinstance(data[PATH], list) else _add_splits
        add(spelt, data[PATH], Place(place.key, origin_of(data, PATH, place.origin)), trains)
        for key in [key for key in spelt if key not in DATASET_KEYS]:
            spelt[key] = spelt.pop(key)  # The saved config then begins with the datasets.
    return spelt


def _spell_dataset(value: object, split: str, place: Place) -> object:
    if isinstance(value, list):
        items = Items()
        for index, item in enumerate(value):
            where = place.child(value, index)
            spelt = _spell_dataset(item, split, where)
            for node in spelt if isinstance(spelt, list) and spelt is not item else [spelt]:
                items.add(cast(Value, node), where.origin)
        return items
    given = with_path(value, place.origin) if is_path(value) else value
    if not isinstance(given, dict) or "type" in given or PATH not in given:
        return value
    path, exports = _exports_at(given[PATH], Place(place.key, origin_of(given, PATH, place.origin)))
    # An export's only split serves for any; of several, only the one of this name does.
    fitting = [export for export in exports if split in export]
    fitting += [{split: nodes} for e in exports if len(e) == 1 for nodes in e.values()]
    fitting = [e for i, e in enumerate(fitting) if all(e[split] != f[split] for f in fitting[:i])]

    def overrides_for(export: Export) -> Overrides:
        return {place.key: _with_options(export[split], given)}

    if not fitting:
        choices = [Choice({split: nodes}) for export in exports for nodes in export.values()]
        raise question(f"{place}: {path} has no {split} split", choices, overrides_for)
    accounts = Accounts(
        path,
        lambda export: [n for nodes in export.values() for n in _with_options(nodes, given)],
        split if len(fitting[0]) > 1 else None,
    )
    if problem := _SEVERAL_READINGS if len(fitting) > 1 else accounts.shortfall(fitting[0]):
        raise question(f"{place}: {path} {problem}", accounts.choices(fitting), overrides_for)
    return _announced(place, fitting[0][split], given)


def _add_joined_splits(data: Section, paths: object, place: Place, trains: bool) -> None:
    """Join several exports split by split. A Holdout serves only if none has validation data."""
    joined: dict[str, list[Value]] = {}
    for path in cast(list[object], paths):
        part = copied(data)
        try:
            _add_splits(part, path, place, trains, holds_out=False)
        except UserError as error:
            raise UserError(
                f"{error}\nThat is for {path} alone: list the other datasets too."
            ) from None
        for split in DATASET_KEYS:
            if (nodes := part.get(split)) != data.get(split):
                joined.setdefault(split, []).extend(nodes if isinstance(nodes, list) else [nodes])
    for split, nodes in joined.items():
        data.put(split, nodes if len(nodes) > 1 else nodes[0], place.origin)
    if isinstance(own := data.get("valid", {}), dict) and "type" not in own:
        where = Place(f"{place.key}.valid", place.origin)
        data.put("valid", _announced(where, _HOLDOUT, own), place.origin)


def _add_splits(
    data: Section, written: object, place: Place, trains: bool, holds_out: bool = True
) -> None:
    """Adds the splits found at a path. The config's own win, or add options if without `type`."""
    path, exports = _exports_at(written, place)
    options = {
        split: given
        for split in DATASET_KEYS
        if isinstance(given := data.get(split, {}), dict) and "type" not in given
    }
    readings = list(map(_for_training, exports))
    # The labels of a reading without training data are accounted for with the others.
    readings = [reading for reading in readings if "train" in reading] or readings
    if "train" in options or not data["train"] or (len(readings) > 1 and "valid" in options):
        _require_one_reading(data, options, path, readings, place, trains)
    for split, nodes in readings[0].items() if len(readings) == 1 else ():
        if split in options and (holds_out or nodes != _HOLDOUT):
            where = Place(f"{place.key}.{split}", place.origin)
            data.put(split, _announced(where, nodes, _own(options, split, nodes)), place.origin)


def _require_one_reading(
    data: Section, options: Options, path: Path, readings: list[Export], place: Place, trains: bool
) -> None:
    """Raises a question unless one reading has training data and uses every labelled image."""
    given = [data[split] for split in DATASET_KEYS if split not in options]
    own_nodes = [n for value in given for n in (value if isinstance(value, list) else [value])]

    def completed(export: Export) -> dict[str, list[AnyNode]]:
        return {s: _with_options(nodes, _own(options, s, nodes)) for s, nodes in export.items()}

    def nodes_of(export: Export) -> list[AnyNode]:
        found = [node for nodes in completed(export).values() for node in nodes]
        return found + [node for node in own_nodes if isinstance(node, dict) and "type" in node]

    def overrides_for(export: Export) -> Overrides:
        # The path may stay on the command line, and would bring its own `test` back.
        splits = {**completed(export), **{s: None for s in readings[0] if s not in export}}
        return {f"data.{s}": splits[s] for s in DATASET_KEYS if s in splits and s in options}

    accounts = Accounts(path, nodes_of)
    if len(readings) > 1:
        problem = _SEVERAL_READINGS
    elif not (problem := accounts.shortfall(readings[0]) or "") and (
        "train" in readings[0] or not trains
    ):
        return
    choices = [c for c in accounts.choices(readings, may_validate=True) if "train" in c.export]
    if not any("train" in reading for reading in readings):
        parts = (nodes for reading in readings for nodes in reading.values())
        alone = [_for_training({WHOLE: nodes}) for nodes in parts if nodes != _HOLDOUT]
        choices += [Choice(export, "To train on one part alone:") for export in alone]
    raise question(f"{place}: {path} {problem or 'has no train split'}", choices, overrides_for)


def _own(options: Options, split: str, nodes: list[Node]) -> Mapping[str, object]:
    """Returns a split's options. A Holdout is cut from `train`, so it drops those they share."""
    own, train = options.get(split, {}), options.get("train", {})
    if nodes != _HOLDOUT:
        return own
    section = _section(own, IN_CODE)
    for key in [key for key in own if key in train and own[key] == train[key]]:
        del section[key]
    return section


def _with_options(nodes: list[Node], options: Mapping[str, object]) -> list[AnyNode]:
    return [{**node, **_options_of(options, position)} for position, node in enumerate(nodes)]


def _options_of(options: Mapping[str, object], position: int) -> Section:
    """Returns the options for one of a split's nodes. Those under its number are for it alone."""
    section = _section(options, IN_CODE)
    for key in [key for key in options if key == PATH or str(key).isdecimal()]:
        del section[key]
    if isinstance(own := options.get(str(position)), dict):
        for key, value in own.items():
            section.put(key, value, origin_of(own, key, IN_CODE))
    return section


def _for_training(export: Export) -> Export:
    """Trains on an undivided export, and adds a Holdout if there is no validation split."""
    splits = {"train": export.get(WHOLE), "valid": _HOLDOUT, **export}
    return {split: nodes for split in DATASET_KEYS if (nodes := splits.get(split))}


def _exports_at(written: object, place: Place) -> tuple[Path, list[Export]]:
    path = Path(check(written, Path, {}, place))
    try:
        exports = find_exports(path)
    except UserError as error:
        raise UserError(f"{place}: {error}") from error
    if not exports:
        raise UserError(f"{place}: {path} {why_no_export(path)}")
    return path, exports


def _announced(place: Place, nodes: list[Node], options: Mapping[str, object]) -> object:
    """Logs the nodes that were found, and returns them with the user's options for the config."""
    origin, items = replace(place.origin, text=None), Items()
    if beyond := [key for key in options if str(key).isdecimal() and int(key) >= len(nodes)]:
        raise UserError(f"{place}.{beyond[0]}: {len(nodes)} datasets were found, numbered from 0")
    for position, node in enumerate(nodes):
        section, own = _section(node, origin), _options_of(options, position)
        for key in own:
            section.put(key, own[key], origin_of(own, key, origin))
        items.add(section, origin)
    value = items[0] if len(items) == 1 else items
    verb = "No validation data found, so using" if nodes[0]["type"] == "Holdout" else "Found"
    logger.info(f"{verb} {place.key}: {dump_inline(value)}")
    return value


def _section(values: Mapping[str, object], origin: Origin) -> Section:
    section = Section()
    for key, value in values.items():
        section.put(key, value, origin_of(values, key, origin))
    return section
