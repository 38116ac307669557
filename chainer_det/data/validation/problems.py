"""Collects what is wrong with a dataset: problems, which are counted, and errors, which stop."""

import contextlib
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from chainer_det.errors import UserError

N_EXAMPLES = 3
MAX_ERRORS_SHOWN = 20
# A reader does not know its own key in the config, so the builder puts that in place of this.
OWN_KEY = "data.SPLIT"


def setting(option: str, value: object) -> str:
    """Returns the override that sets a reader's option, quoted for the shell."""
    return shlex.quote(f"{OWN_KEY}.{option}={value}")


@contextlib.contextmanager
def advising_encoding() -> Iterator[None]:
    """Names the `encoding` option in the error for a file that cannot be decoded."""
    try:
        yield
    except UserError as error:
        if not isinstance(error.__cause__, UnicodeDecodeError):
            raise
        raise UserError(
            f"{error}, or name its encoding. Windows writes Western languages as "
            f"{setting('encoding', 'cp1252')} (Cyrillic as cp1251, Japanese as cp932, Chinese as "
            "gb18030)"
        ) from error


@dataclass
class Problem:
    """One kind of problem that was corrected or skipped, with its count and a few examples."""

    kind: str
    count: int
    examples: list[str]

    def __str__(self) -> str:
        more = ", ..." if self.count > len(self.examples) else ""
        return f"{self.kind}: {self.count} ({', '.join(self.examples)}{more})"


@dataclass
class Problems:
    by_kind: dict[str, Problem] = field(default_factory=dict)

    def add(self, kind: str, examples: Iterable[str], count: int = 1) -> None:
        if count:
            problem = self.by_kind.setdefault(kind, Problem(kind, 0, []))
            problem.count += count
            problem.examples = list(dict.fromkeys([*problem.examples, *examples]))[:N_EXAMPLES]

    def __iter__(self) -> Iterator[Problem]:
        return iter(self.by_kind.values())


class ErrorList:
    """Collects errors, so that the user can mend them in one go."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.messages.append(str(error))

    def raise_any(self) -> None:
        if self.messages:
            raise UserError(first_errors(self.messages))


def first_errors(messages: list[str]) -> str:
    """Puts the first messages on a line each, and counts the others."""
    shown, rest = messages[:MAX_ERRORS_SHOWN], len(messages) - MAX_ERRORS_SHOWN
    return "\n".join(shown + ([f"... and {rest} more"] if rest > 0 else []))
