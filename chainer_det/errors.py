"""The errors that reach the user as a message instead of a traceback."""

import difflib
import importlib
import os
import platform
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """A mistake in the config, the data or the arguments. Exit status 2."""


class RunError(RuntimeError):
    """A run that cannot go on, for a cause that the message explains. Exit status 1."""


class Diverged(RunError):
    """The loss, the gradients or the weights are no longer finite."""


def import_extra(module: str, extra: str) -> ModuleType:
    """A module that only one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"this needs {module} ({error}). Install the `{extra}` extra: "
            f"pip install '.[{extra}]' in chainer_det's checkout"
        ) from error


def nearest(word: object, choices: Iterable[str]) -> str | None:
    """The choice that `word` may be a misspelling of."""
    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(str(word).casefold(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest choice, or else the choices."""
    choices = list(dict.fromkeys(choices))
    if (near := nearest(word, choices)) is not None:
        return f"; did you mean {near}?"
    return f"; choose from {listing(choices, 30)}" if choices else ""


def listing(items: Iterable[object], limit: int = 5) -> str:
    """`a, b, c and 4 more`."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def unsupported_system() -> str | None:
    """Workers, locks and signals need a POSIX system."""
    if hasattr(os, "fork"):
        return None
    return f"chainer_det needs Linux, and this is {platform.system()}. On Windows, use WSL 2."
