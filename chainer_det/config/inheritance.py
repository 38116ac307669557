"""Finds config files, and combines them through `extends` and overrides."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from chainer_det.config.paths import expand, locate
from chainer_det.config.tree import Items, Origin, Section, Value
from chainer_det.config.yaml_text import dump_inline, parse, parse_file
from chainer_det.errors import UserError, listing, suggest

T = TypeVar("T")

MAX_FILES = 100
DATASET_KEYS = ("train", "valid", "test")
PATH = "path"  # `data: X` is short for `data: {path: X}`, and so is a dataset's `X`.
# A dataset is replaced whole: merged arguments of two datasets would name the wrong files.
_ALWAYS_REPLACED = {("data", key) for key in DATASET_KEYS}

logger = logging.getLogger(__name__)


class Argument(str):
    """An override that was given as a keyword argument in Python. Errors name the argument."""

    source: str

    def __new__(cls, key: str, value: object) -> "Argument":
        text = super().__new__(cls, f"{key}={dump_inline([_as_yaml(value)])[1:-1]}")
        text.source = f"the argument `{key}`"
        return text


def _as_yaml(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _as_yaml(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_yaml, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str | int | float | None):
        return value
    raise UserError(f"a setting holds numbers, texts, paths, lists and dicts, not {value!r:.60}")


def bundled_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    files = sorted(folder.rglob("*.yaml"))
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files}


def find_config(name: str | Path, beside: Path | None = None) -> Path:
    """Return the file at the path `name`, or else the bundled config of that name."""
    text = expand(str(name))
    path = locate(text, beside)
    if path and not path.is_dir():
        return Path(text) if path == Path(text).absolute() else path
    bundled = bundled_configs()
    key = text.removeprefix("configs/").removesuffix(".yaml") if "configs/" in text else text
    if key in bundled:
        return bundled[key]
    if path and (path / "run.json").is_file():  # A run's folder stands for its saved config.
        return find_config(path / "config.yaml")
    if path:
        raise UserError(f"{name} is a folder, not a config file")
    raise UserError(f"{name}: no such file or bundled config{suggest(name, bundled)}")


def load_tree(path: Path, overrides: Iterable[str] = ()) -> Section:
    tree = _load(path, (), [])
    apply_overrides(tree, overrides)
    return tree


def apply_overrides(tree: Section, overrides: Iterable[str]) -> None:
    for override in sorted(overrides, key=_precedence):
        _apply_override(tree, override)


def is_path(value: object) -> bool:
    """Return whether `data`, or a dataset, is given as a path. A folder's name may be a number."""
    return isinstance(value, str | Path | int | float) and not isinstance(value, bool)


def is_paths(value: object) -> bool:
    """Return whether `data` is given as one path or as a list of them."""
    return all(map(is_path, value)) and bool(value) if isinstance(value, list) else is_path(value)


def with_path(path: object, origin: Origin) -> Section:
    section = Section()
    section.put(PATH, path, origin)
    return section


def _precedence(override: str) -> int:
    """Sort new data and new types first, since they clear the keys that other overrides set."""
    key, _, text = override.partition("=")
    if key.strip() == f"data.{PATH}" or (key.strip() == "data" and "{" not in text.strip()[:1]):
        return 0
    return 1 if key.endswith(".type") else 2


def merge(base: Value, update: T, keys: tuple[str, ...] = ()) -> T | Section:
    """Two mappings merge key by key, unless their `type` differs. Otherwise `update` wins."""
    if not (isinstance(base, Section) and isinstance(update, Section)) or keys in _ALWAYS_REPLACED:
        return update
    if "type" in base and update.get("type", base["type"]) != base["type"]:
        return update
    merged = Section()
    has_new_data = keys == ("data",) and PATH in update
    for key in {**base, **update}:
        if key in update:
            merged.put(key, merge(base.get(key), update[key], (*keys, key)), update.origins[key])
        elif not (has_new_data and key in DATASET_KEYS):
            merged.put(key, base[key], base.origins[key])
    return merged


def _load(path: Path, children: tuple[Path, ...], seen: list[Path]) -> Section:
    seen.append(path)
    if len(seen) > MAX_FILES:
        raise UserError(f"{seen[0]}: extends more than {MAX_FILES} files")
    tree = parse_file(path)
    if not isinstance(tree, Section):
        found = "nothing" if tree is None else "a list" if isinstance(tree, list) else "plain text"
        raise UserError(f"{path}:1: a config holds lines of `key: value`, but this holds {found}")
    if is_paths(tree.get("data")):
        tree["data"] = with_path(tree["data"], tree.origins["data"])
    parents = tree.pop("extends", None) or []
    lineage = (*children, path.resolve())
    base = Section()
    for name in parents if isinstance(parents, list) else [parents]:
        where = tree.origins["extends"]
        if not isinstance(name, str):
            raise UserError(f"{where}: extends: expected a config's name or path, got {name!r}")
        try:
            parent = find_config(name, where.folder)
        except UserError as error:
            raise UserError(f"{where}: extends: {error}") from None
        if parent.resolve() in lineage:
            cycle = " -> ".join(file.name for file in (*lineage, parent))
            raise UserError(f"{where}: extends: the files form a cycle: {cycle}")
        base = merge(base, _load(parent, lineage, seen))
    _set_layer(tree, len(seen) - len(children))  # This counts the files that are fully loaded.
    return merge(base, tree)


def _set_layer(tree: Value, layer: int) -> None:
    if isinstance(tree, Section | Items):
        node: Any = tree
        for key, origin in node.origins.items():
            node.origins[key] = replace(origin, layer=layer)
            _set_layer(node.get(key) if isinstance(node, dict) else node[key], layer)


def _apply_override(tree: Section, override: str) -> None:
    dotted, equals, text = override.partition("=")
    keys = dotted.strip().split(".")
    origin = Origin(
        override.source if isinstance(override, Argument) else f"override {override}",
        layer=MAX_FILES + 1,
    )
    if not equals or not all(keys):
        raise UserError(f"{origin}: expected key.path=value, such as optimizer.lr=1e-3")
    value = parse(text, origin)
    if not isinstance(value, dict | list) and text.strip()[:1] not in "'\"":
        origin = replace(origin, text=text.strip())
    if keys == ["data", PATH] or (keys == ["data"] and is_paths(value)):
        keys, value = ["data"], with_path(value, origin)

    node: Any = tree
    for depth, name in enumerate(keys):
        above = ".".join(keys[:depth])
        if isinstance(node, list):
            if not name.isdecimal() or int(name) >= len(node):
                raise UserError(f"{origin}: {above} is a list of {len(node)}, numbered from 0")
            key: Any = int(name)
            old = node[key]
        elif isinstance(node, Section):
            key, old = name, node.get(name)
        else:
            raise UserError(f"{origin}: {above} is a single value and has no keys")

        if depth == len(keys) - 1:
            if key == "type" and old not in (None, value):
                if dropped := [other for other in node if other != "type"]:
                    logger.info(f"{origin}: the new type drops {above}'s {listing(dropped)}")
                node.clear()
            node[key] = merge(old, value, tuple(keys))
            if isinstance(node, Section | Items):
                node.origins[key] = origin
        elif old is None:
            node[key], node.origins[key] = Section(), replace(origin, text=None)
        elif (
            is_path(old)
            and tuple(keys[:2]) in _ALWAYS_REPLACED
            and (depth == 1 or (depth == 2 and isinstance(node, list)))
        ):
            node[key] = with_path(old, node.origins[key])
        node = node[key]
