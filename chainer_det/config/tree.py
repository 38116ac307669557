"""Dicts and lists that remember where each of their values was written."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Origin:
    source: str
    line: int | None = None
    folder: Path | None = None  # Where relative paths are looked up first.
    text: str | None = None  # A bare scalar as typed: `1.10` may turn out to be a name.

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


IN_CODE = Origin("config")


class Section(dict[str, Any]):
    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[str, Origin] = {}

    def put(self, key: str, value: Any, origin: Origin) -> None:
        self[key] = value
        self.origins[key] = origin


class Items(list[Any]):
    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[int, Origin] = {}

    def add(self, value: Any, origin: Origin) -> None:
        self.origins[len(self)] = origin
        self.append(value)


def origin_of(container: object, key: str | int, default: Origin = IN_CODE) -> Origin:
    return getattr(container, "origins", {}).get(key, default)


@dataclass(frozen=True)
class Place:
    """A value's dotted key and origin: the start of a message about it."""

    key: str = ""
    origin: Origin = IN_CODE

    def child(self, container: object, key: str | int) -> "Place":
        dotted = f"{self.key}.{key}" if self.key else str(key)
        return Place(dotted, origin_of(container, key, self.origin))

    def __str__(self) -> str:
        return f"{self.origin}: {self.key}" if self.key else str(self.origin)


def plain(value: Any) -> Any:
    """The same tree in ordinary dicts and lists."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def differences(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """`(dotted key, old value, new value)` for each change. An absent value counts as None."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif old != new:
        yield key, old, new
