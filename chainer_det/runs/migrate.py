"""Brings what an earlier release saved up to date. No other module knows a format's version.

A version becomes named settings, so an old run keeps the split and the reading it trained with.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from chainer_det.config.inheritance import DATASET_KEYS, bundled_configs
from chainer_det.config.tree import Origin, Section, copied, origin_of
from chainer_det.errors import UserError

# This release writes these versions.
CONFIG_FORMAT = 3  # Up to 2, a config called it `data.version`.
EXPORT_FORMAT = 1
RUN_FORMAT = 1
SNAPSHOT_FORMAT = 2
THRESHOLDS_FORMAT = 1
WEIGHTS_FORMAT = 1

FORMAT = "format_version"

Tree = TypeVar("Tree", bound=dict[str, Any])

# These settings restore old behaviours. The key is the last config format that behaved so.
_DATA_SETTINGS: dict[int, dict[str, Any]] = {
    1: {
        "pixel_range": "high_byte",
        "alpha": "drop",
        "always_turn_tiff": True,
        "repeated_boxes": "keep",
        "merge_listed_spellings": True,
    },
    2: {"overlap": "drop_from_valid"},
}
_DATASET_SETTINGS: dict[int, dict[str, dict[str, Any]]] = {
    1: {
        "CSV": {"keep_apostrophes": True},
        "YOLO": {"beside_first": True},
        "Holdout": {"keep_together": "nothing"},
    },
    2: {
        "COCO": {"placeholders": "keep", "crowd_masks": "crowds"},
        "CSV": {"placeholders": "keep"},
        "CVAT": {"placeholders": "keep"},
        "LabelMe": {"mask_corners": "exclusive"},
        "VOC": {"placeholders": "keep"},
        "YOLO": {"placeholders": "keep", "class_lists": "description"},
        "Holdout": {"keep_together": "copies"},
    },
}
_FORMATS_UNKNOWN_TO_1 = ["AVIF", "GIF", "JPEG2000", "PPM"]


def require_known_format(where: Path | str, found: object, newest: int) -> None:
    if not isinstance(found, int) or found > newest:
        raise UserError(
            f"{where} has format version {found}, and this release reads up to {newest}; "
            "upgrade chainer_det"
        )


def stamped(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with its format version, ready to be saved."""
    return {**config, FORMAT: CONFIG_FORMAT}


def upgrade_config(config: dict[str, Any], source: Path, is_saved: bool) -> None:
    """Replace the config's version, if it has one, by the settings that it stood for."""
    data = config["data"] if isinstance(config.get("data"), dict) else {}
    unmarked = 1 if is_saved else CONFIG_FORMAT
    version = data.pop("version", None) or config.get(FORMAT) or unmarked
    config.pop(FORMAT, None)
    require_known_format(source, version, CONFIG_FORMAT)
    for last in range(version, CONFIG_FORMAT):
        _set_defaults(data, _DATA_SETTINGS[last])
    for _, node in _datasets(data):
        own = node.pop("version", None) if node["type"].isidentifier() else None
        for last in range(own or version, CONFIG_FORMAT):
            _set_defaults(node, _DATASET_SETTINGS[last].get(node["type"], {}))
        if version == 1 and node.get("skip_bad_images") and node["type"].isidentifier():
            node.setdefault("skip_formats", list(_FORMATS_UNKNOWN_TO_1))


def with_old_settings(data: dict[str, Any], resumed: Mapping[str, Any]) -> dict[str, Any]:
    """Add the settings of the resumed run's `data`, which its user never wrote down."""
    data = copied(data)
    if data.get("pixel_range") == "auto":
        data["pixel_range"] = None
    names = {name for settings in _DATA_SETTINGS.values() for name in settings}
    _set_defaults(data, {name: resumed[name] for name in sorted(names & resumed.keys())})
    tables = (table for by_type in _DATASET_SETTINGS.values() for table in by_type.values())
    names = {"skip_formats", *(name for table in tables for name in table)}
    earlier = dict(_datasets(resumed))
    for place, node in _datasets(data):
        if (old := earlier.get(place)) and old["type"] == node["type"]:
            _set_defaults(node, {name: old[name] for name in sorted(names & old.keys())})
    return data


def with_old_recipe(config: Tree, resumed: Mapping[str, Any]) -> Tree:
    """Resume a run from before `model.refine` with its own optimizer, and not the recipe's new one.

    What the user wrote still counts.
    """
    if config["model"].get("refine") != "auto" or "refine" in resumed["model"]:
        return config
    config, recipes = copied(config), set(map(str, bundled_configs().values()))

    def restored(node: Any, old: Any, origin: Origin) -> Any:
        if not isinstance(node, dict):
            return old if origin.source in recipes else node
        old, result = old if isinstance(old, dict) else {}, Section()
        for key in {**old, **node}:
            own = origin_of(node, key)
            value = restored(node[key], old.get(key), own) if key in node else old[key]
            if value not in (None, {}):
                result.put(key, value, own)
        return result

    for key in ("optimizer", "parameters"):
        config[key] = restored(config.get(key), resumed.get(key), origin_of(config, key))
    return config


def upgrade_info(info: dict[str, Any], path: Path) -> None:
    """Upgrade the content of `run.json`, in which the first release listed no outputs."""
    require_known_format(path, info[FORMAT], RUN_FORMAT)
    info.setdefault("outputs", None)


def upgrade_snapshot(
    path: Path, version: object, experiment: dict[str, Any], arrays: dict[str, np.ndarray]
) -> None:
    require_known_format(path, version, SNAPSHOT_FORMAT)
    upgrade_config(experiment["config"], path, is_saved=True)
    if version == 1:
        experiment["scored_data"] = None
        logs = (name for name, kind in experiment["extensions"].items() if kind == "LogReport")
        for prefix in (f"extensions/{name}/" for name in logs):
            if prefix + "state" in arrays:
                entries, *rest = json.loads(str(arrays[prefix + "state"]))
                lines = "".join(json.dumps(entry) + "\n" for entry in entries)
                arrays[prefix + "entries"] = np.frombuffer(zlib.compress(lines.encode()), np.uint8)
                arrays[prefix + "state"] = np.array(json.dumps(rest))


def _set_defaults(node: dict[str, Any], settings: Mapping[str, Any]) -> None:
    node.update({name: value for name, value in settings.items() if node.get(name) is None})


def _datasets(data: Mapping[str, Any]) -> Iterator[tuple[tuple[str, int], dict[str, Any]]]:
    """Yield the split and position of each dataset, and its node."""
    for split in DATASET_KEYS:
        value = data.get(split)
        for position, node in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(node, dict) and isinstance(node.get("type"), str):
                yield (split, position), node
