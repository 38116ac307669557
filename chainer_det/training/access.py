"""Declares what a trainer's extensions may have, and finds them. Chainer keeps them private."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar, runtime_checkable

from chainer import AbstractSerializer
from chainer.training import Extension, Trainer

T = TypeVar("T")
TriggerFunction = Callable[[Trainer], bool]


class ExtensionEntry(Protocol):
    extension: Extension
    trigger: TriggerFunction


@runtime_checkable
class HasState(Protocol):
    """Snapshots save the state of such an extension or trigger. A plain function has none."""

    def serialize(self, serializer: AbstractSerializer) -> None: ...


@runtime_checkable
class WritesFiles(Protocol):
    """Such an extension names the files that it writes in the run folder."""

    output_templates: Sequence[str]


def extension_entries(trainer: Trainer) -> Mapping[str, ExtensionEntry]:
    return trainer._extensions


def extensions_of(trainer: Trainer, kind: type[T]) -> list[T]:
    entries = extension_entries(trainer).values()
    return [entry.extension for entry in entries if isinstance(entry.extension, kind)]
