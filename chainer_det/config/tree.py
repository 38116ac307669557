"""Defines dicts and lists that remember where each of their values was written."""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Scalar: TypeAlias = str | int | float | bool | None
Value: TypeAlias = "Scalar | list[Value] | dict[str, Value]"  # What YAML can hold.


@dataclass(frozen=True)
class Origin:
    """Says where a value was written: in a file, in an override, or in code."""

    source: str
    line: int | None = None
    folder: Path | None = None  # Relative paths are looked up here first.
    text: str | None = None  # The unquoted spelling is kept, so that a name `1.10` is not 1.1.
    layer: int = 0  # A file lies above those that it extends, and an override above all files.

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


IN_CODE = Origin("config")


class Section(dict[str, Any]):
    """A YAML mapping. The checker, not mypy, knows the type of each key's value."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[str, Origin] = {}

    def put(self, key: str, value: object, origin: Origin) -> None:
        self[key] = value
        self.origins[key] = origin


class Items(list[Value]):
    """A YAML list."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[int, Origin] = {}

    def add(self, value: Value, origin: Origin) -> None:
        self.origins[len(self)] = origin
        self.append(value)


def origin_of(container: object, key: str | int, default: Origin = IN_CODE) -> Origin:
    origins: dict[Any, Origin] = container.origins if isinstance(container, Section | Items) else {}
    return origins.get(key, default)


@dataclass(frozen=True)
class Place:
    """A value's dotted key and origin. Messages about the value start with this."""

    key: str = ""
    origin: Origin = IN_CODE

    def child(self, container: object, key: str | int) -> "Place":
        dotted = f"{self.key}.{key}" if self.key else str(key)
        return Place(dotted, origin_of(container, key, self.origin))

    def __str__(self) -> str:
        return f"{self.origin}: {self.key}" if self.key else str(self.origin)


def copied(tree: T) -> T:
    """Return a copy that can be edited at any depth, with the same origins and components."""
    if not isinstance(tree, dict | list):
        return tree
    result: Any = copy.copy(tree)
    for key in result if isinstance(result, dict) else range(len(result)):
        result[key] = copied(result[key])
    if isinstance(result, Section | Items):
        result.origins = result.origins.copy()
    return result


def plain(value: object) -> Any:
    """Return the same tree in ordinary dicts and lists."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def differing_values(trees: Sequence[Any], key: str = "") -> dict[str, list[Value]]:
    """Map each dotted key on which the trees differ to their values. An absent one is None."""
    if all(tree == trees[0] for tree in trees):
        return {}
    if (
        all(isinstance(tree, list) for tree in trees)
        and len(set(map(len, trees))) == 1
        and any(isinstance(item, dict) for item in trees[0])
    ):
        trees = [dict(enumerate(tree)) for tree in trees]
    if not all(isinstance(tree, dict) for tree in trees):
        return {key: plain(list(trees))}
    found: dict[str, list[Value]] = {}
    for name in dict.fromkeys(name for tree in trees for name in tree):
        found |= differing_values([tree.get(name) for tree in trees], f"{key}.{name}".lstrip("."))
    return found


def shown(value: object) -> str:
    """Write `value` on one line, much as a config would write it."""
    return json.dumps(value, ensure_ascii=False).replace('"', "")
