"""Defines the errors that reach the user as a message instead of a traceback."""

import contextlib
import difflib
import importlib
import os
import platform
from collections.abc import Iterable, Iterator
from types import ModuleType


class UserError(ValueError):
    """The config, the data or the arguments have a mistake. The exit status is 2."""


class RunError(RuntimeError):
    """The run cannot go on, for a cause that the message explains. The exit status is 1."""


class Diverged(RunError):
    """The loss, the gradients or the weights are no longer finite."""


@contextlib.contextmanager
def errors_at(place: object) -> Iterator[None]:
    """Start the message of any `UserError` in the block with `place`, such as a file or a key."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that only one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"this needs {module} ({error}). Install the `{extra}` extra: "
            f"pip install '.[{extra}]' in chainer_det's checkout"
        ) from error


def nearest(word: object, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` may be a misspelling of."""
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(str(word).casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return an ending for an error message, which offers the nearest choice or lists them all."""
    choices = list(dict.fromkeys(choices))
    if (near := nearest(word, choices)) is not None:
        return f"; did you mean {near}?"
    return f"; choose from {listing(choices, 30)}" if choices else ""


def listing(items: Iterable[object], limit: int = 5) -> str:
    """Join the items as `a, b, c and 4 more`."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def unsupported_system() -> str | None:
    """Return a message if this is not a POSIX system, which workers, locks and signals need."""
    if hasattr(os, "fork"):
        return None
    return f"chainer_det needs Linux, and this is {platform.system()}. On Windows, use WSL 2."
