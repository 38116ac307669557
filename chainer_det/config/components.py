"""Builds objects from components: the nodes of a config that have a `type` and arguments."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from chainer_det.config.paths import expand, locate
from chainer_det.config.tree import Place, Section
from chainer_det.errors import RunError, UserError, suggest

POSITIONAL = "_args"  # The key for arguments that go by position.
SAVED_SOURCES = "sources"  # A run folder keeps its copies of the user's packages here.


@dataclass(frozen=True)
class Entry:
    """A built-in component."""

    target: Callable[..., object]
    kinds: Mapping[str, object] = field(default_factory=dict)  # Types of unannotated arguments.
    aliases: Mapping[str, str] = field(default_factory=dict)  # Maps a key to its argument.
    wiring: Mapping[str, str] = field(default_factory=dict)  # Maps an argument to its `$name`.
    ranks: str | None = None  # Where an extension runs: "all" or "main".


@dataclass(frozen=True)
class Slot:
    """A place in the config that takes components."""

    entries: Mapping[str, Entry]
    context: tuple[str, ...] = ("comm",)  # What `$name` can stand for here.
    # Keys that the builder reads, unless the component has an argument of that name.
    builder_keys: Mapping[str, object] = field(default_factory=dict)


class Component(Section):
    """A checked `{type: ..., ...}` node."""

    entry: Entry
    slot: Slot
    place: Place
    built_in: bool

    def takes(self, name: str) -> bool:
        return name in parameters_of(self.entry.target)


def parameters_of(target: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """Return the parameters of `target`, with annotations evaluated where that is possible."""
    try:
        parameters = dict(inspect.signature(target).parameters)
    except ValueError:  # Compiled code may have no signature.
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}
    function = target.__init__ if inspect.isclass(target) else target
    try:
        hints = typing.get_type_hints(function, include_extras=True)
    except Exception:  # A user's annotation may name something that is not imported.
        hints = {}
    for name, parameter in list(parameters.items()):
        hint = hints.get(name, parameter.annotation)
        parameters[name] = parameter.replace(annotation=hint)
        if parameter.kind is parameter.VAR_KEYWORD and typing.get_origin(hint) is typing.Unpack:
            del parameters[name]
            options = typing.get_type_hints(typing.get_args(hint)[0], include_extras=True)
            for key, kind in options.items():
                parameters[key] = inspect.Parameter(
                    key, parameter.KEYWORD_ONLY, default=..., annotation=kind
                )
    return parameters


def is_import_name(name: object) -> bool:
    return isinstance(name, str) and ("." in name or ":" in name)


def import_target(name: str, beside: Path | None) -> tuple[str, Callable[..., object]]:
    """Import `package.module.Name` or `file.py:Name`.

    Return `name` with its file's full path, and the class or function.
    """
    home, _, attribute = name.rpartition(":" if ":" in name else ".")
    try:
        if home.endswith(".py"):
            path = locate(expand(home), beside)
            if path is None:
                raise UserError(f"{home} is neither beside the config nor in the working directory")
            _make_importable(path.parent)
            _fall_back_on_copies(path.parent)
            name, module = f"{path}:{attribute}", _import_file(path)
        else:
            for folder in filter(None, [beside, Path.cwd()]):
                _make_importable(folder, home.partition(".")[0])
            _fall_back_on_copies(beside)
            module = importlib.import_module(home)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"cannot import {home}: {describe_failure(error)}") from error
    target = getattr(module, attribute, None)
    if not callable(target):
        public = (key for key, value in vars(module).items() if callable(value) and key[0] != "_")
        raise UserError(f"{home} has no class or function {attribute}{suggest(attribute, public)}")
    return name, target


def instantiate(value: object, context: Mapping[str, object], /, **replaced: object) -> Any:
    """Build every component in `value`. `replaced` overrides the outermost one's arguments."""
    if isinstance(value, Component):
        return _build(value, context, replaced)
    if isinstance(value, dict):
        return {key: instantiate(item, context) for key, item in value.items()}
    if isinstance(value, list):
        return [instantiate(item, context) for item in value]
    if isinstance(value, str) and value.startswith("$") and value[1:] in context:
        return context[value[1:]]
    return value


def components_in(value: object) -> Iterator[Component]:
    if isinstance(value, Component):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from components_in(item)


def describe_failure(error: BaseException) -> str:
    """Describe an exception from the user's code in one line, and say where it was raised."""
    frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if f.filename[0] != "<"]
    frames = [f for f in frames if Path(f.filename).parent != Path(__file__).parent]
    unhelpful = not frames or isinstance(error, ImportError | SyntaxError)
    where = "" if unhelpful else f" ({frames[-1].filename}:{frames[-1].lineno})"
    return f"{type(error).__name__}: {error}{where}"


def _build(node: Component, context: Mapping[str, object], replaced: dict[str, object]) -> object:
    arguments: dict[str, Any] = {}
    if node.built_in:
        arguments = {name: value for name, value in context.items() if node.takes(name)}
        arguments |= {name: context[source] for name, source in node.entry.wiring.items()}
    for key, value in node.items():
        for_builder = key == "type" or (key in node.slot.builder_keys and not node.takes(key))
        if not for_builder and key not in replaced:
            arguments[node.entry.aliases.get(key, key)] = instantiate(value, context)
    try:
        return node.entry.target(*arguments.pop(POSITIONAL, ()), **{**arguments, **replaced})
    except (RunError, MemoryError):
        raise
    except Exception as error:
        explained = isinstance(error, UserError) or (node.built_in and type(error) is ValueError)
        cause = error if explained else describe_failure(error)
        raise UserError(f"{node.place}: {cause}") from error


def _import_file(path: Path) -> ModuleType:
    name = f"_user_{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _fall_back_on_copies(folder: Path | None) -> None:
    """Let imports find a run folder's copies.

    The project itself comes first, since its modules may read files that lie beside them.
    """
    if folder and (folder / "run.json").is_file() and (folder / SAVED_SOURCES).is_dir():
        _make_importable(folder / SAVED_SOURCES)


def _make_importable(folder: Path, package: str | None = None) -> None:
    """Add `folder` to `sys.path`: first if it holds `package`, else last, to shadow nothing."""
    if package and package not in sys.modules and (folder / package / "__init__.py").is_file():
        sys.path.insert(0, str(folder))
    elif str(folder) not in sys.path:
        sys.path.append(str(folder))
