"""Checks a config tree against signatures, collecting every mistake with its line."""

import collections.abc
import dataclasses
import inspect
import re
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeGuard, Union, get_args, get_origin

from chainer_det.config import paths
from chainer_det.config.components import (
    POSITIONAL,
    Component,
    Entry,
    Slot,
    import_target,
    is_import_name,
    parameters_of,
)
from chainer_det.config.kinds import InSlot, OnDisk, Range, Shorthand, Uncalled
from chainer_det.config.scalars import TYPE_NAMES, Mismatch, convert, has_type
from chainer_det.config.tree import Items, Place, Section
from chainer_det.config.yaml_text import read_scalar
from chainer_det.errors import UserError, nearest, suggest

_UNIONS = (Union, types.UnionType)
_LISTS = (list, tuple, collections.abc.Sequence, collections.abc.Iterable)
_MAPPINGS = (dict, collections.abc.Mapping)
_EMPTY = inspect.Parameter.empty


class _Key(NamedTuple):
    """A key that a mapping accepts. In this module, a `kind` is a type annotation."""

    kind: object
    required: bool


def check(value: object, kind: object, slots: Mapping[str, Slot], place: Place) -> Any:
    """Return a copy of `value` with converted scalars, absolute paths and `Component` nodes."""
    checker = _Checker(slots)
    checked = checker.value(value, kind, place)
    if checker.problems:
        raise UserError("\n".join(checker.problems))
    return checked


def describe(kind: object) -> str:
    """Put a type annotation into words, for an error message."""
    origin, args = get_origin(kind) or kind, get_args(kind)
    if origin is Annotated:
        if isinstance(args[1], Uncalled):
            return "file.py:function"
        if isinstance(args[1], InSlot):
            return "{type: ..., ...}"
        return "a path" if isinstance(args[1], OnDisk) else describe(args[0])
    if origin in _UNIONS:
        return " or ".join(dict.fromkeys(map(describe, args)))
    if origin is Literal:
        return " or ".join(map(str, args))
    if origin is tuple and args and args[-1] is not ...:
        return f"[{', '.join(map(describe, args))}]"
    if origin in _LISTS:
        return "a list"
    if origin in _MAPPINGS or dataclasses.is_dataclass(kind):
        return "a mapping"
    if kind is Path:
        return "a path"
    return TYPE_NAMES.get(kind, "a value") if isinstance(kind, type) else "a value"


class _Checker:
    def __init__(self, slots: Mapping[str, Slot]) -> None:
        self.slots = slots
        self.problems: list[str] = []
        self.context: tuple[str, ...] = ()

    def value(self, value: object, kind: object, place: Place) -> Any:
        try:
            return self._fit(value, kind, place)
        except Mismatch:
            shown = "nothing" if value is None else f"{value!r:.80}"
            if isinstance(value, str) and isinstance(read_scalar(value), int | float):
                shown += ", which its quotes make text"
            self.problems.append(f"{place}: expected {describe(kind)}, got {shown}")
        except UserError as error:
            self.problems.append(f"{place}: {error}")
        return value

    def _fit(self, value: object, kind: object, place: Place) -> Any:
        origin, args = get_origin(kind) or kind, get_args(kind)
        if isinstance(value, str) and re.fullmatch(r"\$\w+", value):
            if value[1:] not in self.context:
                known = (f"${name}" for name in self.context)
                raise UserError(f"{value} is not available here{suggest(value, known)}")
            return value
        if origin is Annotated:
            return self._annotated(value, args[0], args[1], place)
        if origin in _UNIONS:
            return self._union(value, args, place)
        if origin is Literal:
            if isinstance(value, str) and value not in args:
                raise UserError(f"{value} is not allowed{suggest(value, map(str, args))}")
            if value not in args:
                raise Mismatch
            return value
        if origin in _LISTS:
            return self._list(value, origin, args, place)
        if origin in _MAPPINGS:
            return self._mapping(value, args[1] if args else object, place)
        if isinstance(kind, type) and dataclasses.is_dataclass(kind) and not _names_type(value):
            if not isinstance(value, dict):
                raise Mismatch
            section = self._keys(value, Section(), _keys_of(Entry(kind)), place, "key")
            # Defaults are written out, so that a saved config is unaffected if they change.
            for field in dataclasses.fields(kind):
                if field.default not in (None, dataclasses.MISSING):
                    section.setdefault(field.name, field.default)
            return section
        if kind is Path:
            return self._path(value, True, place)
        if isinstance(kind, type) and kind in TYPE_NAMES:
            return convert(value, kind, place.origin.text)
        if _names_type(value):
            return self._component(value, Slot({}, self.context), place)
        if isinstance(value, dict):
            return self._mapping(value, object, place)
        return self._list(value, list, (), place) if isinstance(value, list) else value

    def _annotated(self, value: object, kind: object, marker: object, place: Place) -> object:
        if isinstance(marker, InSlot):
            return self._component(value, self.slots[marker.slot], place)
        if isinstance(marker, Uncalled):
            return self._function(value, place)
        if isinstance(marker, OnDisk):
            return self._path(value, marker.required, place)
        if isinstance(marker, Shorthand):
            try:
                value = marker.spell_out(value, place)
            except UserError as error:
                self.problems.append(str(error))
                return value
            return self._fit(value, kind, place)
        number = self._fit(value, kind, place)
        if isinstance(marker, Range) and not marker.holds(number):
            raise UserError(f"must be {marker.wording}, got {number}")
        return number

    def _union(self, value: object, members: tuple[object, ...], place: Place) -> object:
        if Path in members:
            members = tuple(member for member in members if member is not str)
        for member in sorted(members, key=lambda member: not has_type(value, member)):
            try:
                return self._fit(value, member, place)
            except Mismatch:
                continue
            except UserError:
                if get_origin(member) is not Literal or set(members) <= {member, type(None)}:
                    raise
        raise Mismatch

    def _list(self, value: object, origin: object, args: tuple[object, ...], place: Place) -> Items:
        fixed = origin is tuple and bool(args) and args[-1] is not ...
        if not isinstance(value, list | tuple) or (fixed and len(value) != len(args)):
            raise Mismatch
        items = Items()
        for index, item in enumerate(value):
            child = place.child(value, index)
            kind = args[index if fixed else 0] if args else object
            items.add(self.value(item, kind, child), child.origin)
        return items

    def _mapping(self, value: object, kind: object, place: Place) -> Section:
        if not isinstance(value, dict):
            raise Mismatch
        # Among named components or rules, null removes an inherited one.
        removable = dataclasses.is_dataclass(kind) or any(
            isinstance(marker, InSlot) for marker in get_args(kind)
        )
        section = Section()
        for key, item in value.items():
            if item is not None or not removable:
                child = place.child(value, key)
                section.put(key, self.value(item, kind, child), child.origin)
        return section

    def _path(self, value: object, required: bool, place: Place) -> str:
        written = value if isinstance(value, Path) else convert(value, str, place.origin.text)
        text = paths.expand(str(written))
        path = paths.locate(text, place.origin.folder)
        if path is None and required:
            tried = " or ".join(map(str, paths.candidates(text, place.origin.folder)))
            raise UserError(f"no such file or folder: {tried}")
        # `imagenet` stays the name of weights, even if a folder of that name exists.
        is_name = not required and path is not None and path.is_dir() and "/" not in text
        return text if path is None or is_name else str(path)

    def _function(self, value: object, place: Place) -> object:
        """Check a `file.py:name`, with or without `type:`. A class is built like any component."""
        node = {"type": value} if isinstance(value, str) else value
        if not _names_type(node):
            raise Mismatch
        name, target = import_target(node["type"], place.child(value, "type").origin.folder)
        if len(node) > 1 or inspect.isclass(target):
            return self._component(node, Slot({}, self.context), place)
        function = Component()
        function.slot, function.place, function.built_in = Slot({}), place, False
        function.entry = Entry(lambda: target)
        function.put("type", name, place.origin)
        return function

    def _component(self, value: object, slot: Slot, place: Place) -> object:
        if not isinstance(value, dict):
            raise Mismatch
        name, name_place = value.get("type"), place.child(value, "type")
        if not isinstance(name, str):
            misspelt = next((key for key in value if str(key).lower() in ("type", "name")), "")
            hint = f" (not `{misspelt}`)" if misspelt not in ("", "type") else ""
            raise UserError(f"needs a `type`{hint}{suggest('', slot.entries)}")
        node = Component()
        node.slot, node.place, node.built_in = slot, place, not is_import_name(name)
        try:
            if not node.built_in:
                name, target = import_target(name, name_place.origin.folder)
            elif name not in slot.entries:
                raise UserError(f"unknown type {name}{suggest(name, slot.entries)}")
        except UserError as error:
            self.problems.append(f"{name_place}: {error}")
            return value
        node.entry = slot.entries[name] if node.built_in else Entry(target)
        node.put("type", name, name_place.origin)

        kinds = _keys_of(node.entry, (*slot.context, *node.entry.wiring) if node.built_in else None)
        if not node.built_in and isinstance(value.get(POSITIONAL), list):
            by_name = list(kinds)[len(value[POSITIONAL]) :]
            kinds = {key: kind for key, kind in kinds.items() if key in (*by_name, "**")}
            kinds[POSITIONAL] = _Key(list, False)
        for key, kind in slot.builder_keys.items():
            kinds[key] = _Key(kind, key in kinds and kinds[key].required)
        if "ranks" in slot.builder_keys and not node.built_in and "ranks" not in value:
            self.problems.append(
                f"{place}: say where your extension runs: `ranks: all` or `ranks: main` (rank 0)"
            )
        for alias, argument in node.entry.aliases.items():
            if alias in value and argument in value:
                self.problems.append(f"{place}: {alias} and {argument} are one setting; give one")
        outer, self.context = self.context, slot.context
        self._keys(value, node, kinds, place, "argument")
        self.context = outer
        return node

    def _keys(
        self,
        value: dict[str, object],
        into: Section,
        kinds: dict[str, _Key],
        place: Place,
        noun: str,
    ) -> Section:
        open_ended = kinds.pop("**", None)
        misspelt = set()  # Keys that are reported as misspelt are not reported as missing too.
        for key, item in value.items():
            child = place.child(value, key)
            if key in into:
                continue
            if key in kinds or open_ended:
                kind = kinds[key].kind if key in kinds else object
                into.put(key, self.value(item, kind, child), child.origin)
            else:
                misspelt.add(nearest(key, kinds))
                self.problems.append(f"{child}: unknown {noun}{suggest(key, kinds)}")
        for key, (_, required) in kinds.items():
            if required and key not in value and key not in misspelt:
                hint = f"; write `{key}: ${key}`" if key in self.context else ""
                self.problems.append(f"{place}: the {noun} `{key}` is missing{hint}")
        return into


def _names_type(value: object) -> TypeGuard[dict[str, Any]]:
    """Return whether `value` is a mapping whose `type` names the user's own code."""
    return isinstance(value, dict) and is_import_name(value.get("type"))


def _keys_of(entry: Entry, wired: tuple[str, ...] | None = None) -> dict[str, _Key]:
    """Return the keys that a component accepts.

    `wired` names the arguments that the builder fills in, and is None for the user's own code.
    """
    kinds: dict[str, _Key] = {}
    for name, parameter in parameters_of(entry.target).items():
        if parameter.kind is parameter.VAR_KEYWORD:
            kinds["**"] = _Key(object, False)
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            kind, default = entry.kinds.get(name, parameter.annotation), parameter.default
            if kind is _EMPTY and isinstance(default, bool):
                kind = bool
            elif kind is _EMPTY and wired is not None and isinstance(default, int | float):
                kind = float
            if default is None and kind is not _EMPTY and not isinstance(kind, str):
                kind = Union[kind, None]  # noqa: UP007
            kinds[name] = _Key(kind, default is _EMPTY and name not in (wired or ()))
    for alias, name in entry.aliases.items():
        kinds[alias] = kinds[name]
    return kinds
