"""Reads a legacy config key by key, and makes native nodes that keep its line numbers."""

import inspect
import logging
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from chainer_det.config.components import POSITIONAL, import_target, parameters_of
from chainer_det.config.scalars import TRUTH_WORDS
from chainer_det.config.tree import Origin, Place, Section, origin_of
from chainer_det.errors import UserError, nearest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """How the old trainers were started: their flags, and the number of MPI ranks."""

    gpus: Sequence[int] | None = None
    gpu: bool = False
    communicator: str | None = None
    result_dir: Path | None = None
    n_ranks: int = 1
    latest: bool = False  # If true, the newest run is continued.
    trains: bool = True  # If false, only the model is wanted, so `mode: Test` is accepted.


@dataclass
class Translation:
    tree: Section
    copies: dict[str, Path] = field(default_factory=dict)  # The run folder keeps these files.


class Located(NamedTuple):
    """A value, and the line of the old file that messages about it should name."""

    value: Any
    origin: Origin


class OldSection:
    """A mapping in the old file. It records which keys are read, to warn about the rest."""

    def __init__(self, value: object, place: Place) -> None:
        if not isinstance(value, dict | None):
            raise UserError(f"{place}: expected a mapping, got {value!r:.80}")
        self.values, self.place = value or Section(), place
        self._asked: set[str] = set()
        self._children: list[OldSection] = []

    def get(self, key: str, default: object = None) -> Any:
        self._asked.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def at(self, key: str, default: object = None) -> Located:
        return Located(self.get(key, default), self.where(key).origin)

    def require(self, key: str) -> Located:
        if self.get(key) is None:
            raise UserError(f"{self.place}: the key `{key}` is missing")
        return self.at(key)

    def require_count(self, key: str) -> Located:
        value = self.require(key)
        if type(value.value) is not int or value.value < 1:
            raise UserError(f"{self.where(key)}: expected a whole number, got {value.value!r:.80}")
        return value

    def where(self, key: str) -> Place:
        return self.place.child(self.values, key)

    def child(self, key: str) -> "OldSection":
        return self.adopt(self.get(key), self.where(key))

    def require_child(self, key: str) -> "OldSection":
        self.require(key)
        return self.child(key)

    def adopt(self, value: object, place: Place) -> "OldSection":
        self._children.append(OldSection(value, place))
        return self._children[-1]

    def present(self, *keys: str) -> dict[str, Located]:
        """Return those of `keys` that have a value. All of them count as read."""
        return {key: self.at(key) for key in keys if self.get(key) is not None}

    def arguments(self, key: str = "args") -> dict[str, Located]:
        """Return the arguments for the user's code. `yes` and `no` are booleans, as in PyYAML."""
        args = self.child(key)
        if "type" in args.values:
            raise UserError(f"{args.where('type')}: an argument cannot be called `type`; rename it")
        _read_truth_words(args.values)
        return {name: args.at(name) for name in args.values}

    def node(self, **items: object) -> Section:
        """Make a native mapping. Values that are not `Located` get this section's line."""
        section = Section()
        for key, item in items.items():
            if not isinstance(item, Located):
                item = Located(item, replace(self.place.origin, text=None))
            section.put(key, *item)
        return section

    def as_optimizer(self, type_key: str) -> Located:
        return Located(
            self.node(type=self.require(type_key), **self.arguments()), self.place.origin
        )

    def component(self, *positional: object, **more: object) -> Section:
        leading = {POSITIONAL: list(positional)} if positional else {}
        return self.node(type=self._type(), **leading, **more)

    def takes(self, name: str) -> bool:
        """Return whether the component has an argument of this name."""
        return name in parameters_of(self._target())

    def source_file(self) -> Path | None:
        try:
            file = inspect.getsourcefile(self._target())
        except TypeError:
            return None
        return Path(file) if file else None

    def warn_of_unread(self) -> None:
        for key in self.values:
            if key not in self._asked:
                meant = nearest(key, self._asked)
                hint = f"; did you mean {meant}?" if meant else ""
                logger.warning(f"{self.where(key)}: unknown, and ignored{hint}")
        for child in self._children:
            child.warn_of_unread()

    def _type(self) -> Located:
        name, module, file = self.require("name").value, self.get("module"), self.get("file")
        if not module and not file:
            raise UserError(f"{self.place}: needs a `module` or a `file`")
        origin = replace(self.where("module" if module else "file").origin, text=None)
        if module:
            return Located(f"{module}.{name}", origin)
        # The old trainers looked in the working directory.
        return Located(
            f"{file}:{name}", replace(origin, folder=None) if Path(str(file)).exists() else origin
        )

    def _target(self) -> Callable[..., object]:
        name, origin = self._type()
        try:
            return import_target(name, origin.folder)[1]
        except UserError as error:
            raise UserError(f"{Place(self.place.key, origin)}: {error}") from error


def free_name(name: str, taken: Collection[str]) -> str:
    """Return `name`, or else `name_1`, `name_2`, ..., as Chainer names extensions of one kind."""
    return next(
        n for i in range(len(taken) + 1) if (n := f"{name}_{i}" if i else name) not in taken
    )


def refuse_several_gpus(where: object, file: Path, gpus: Sequence[int], flags: str) -> NoReturn:
    raise UserError(
        f"{where}: several GPUs are trained with one MPI rank each, not from one process. "
        f"This does the same:\n  CUDA_VISIBLE_DEVICES={','.join(map(str, gpus))} "
        f"mpiexec -n {len(gpus)} chainer-det train {shlex.quote(str(file))}{flags}"
    )


def _read_truth_words(tree: Any) -> None:
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        if isinstance(tree[key], str) and origin_of(tree, key).text:
            tree[key] = TRUTH_WORDS.get(tree[key].lower(), tree[key])
        _read_truth_words(tree[key])
