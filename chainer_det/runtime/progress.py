"""Progress of long scans, on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TextIO, TypeVar

from chainer_det.runtime.world import launched_as, under_open_mpi

T = TypeVar("T")

CLEAR_LINE = "\r\x1b[K"
_QUIET_SECONDS = 2


def is_terminal(stream: TextIO) -> bool:
    """Open MPI gives its ranks a terminal even when its own output goes to a file."""
    return stream.isatty() and not under_open_mpi()


def progress(items: Iterable[T], doing: str) -> Iterator[T]:
    """Silent at first. Then a self-updating line, or a plain one now and then in a batch log."""
    on_terminal, speaks = is_terminal(sys.stderr), launched_as()[0] == 0
    total = f"/{len(items)}" if isinstance(items, Sized) else ""
    due, shown = time.monotonic() + _QUIET_SECONDS * (1 if on_terminal else 3), False
    try:
        for done, item in enumerate(items):
            if speaks and time.monotonic() > due:
                due, shown = time.monotonic() + (0.2 if on_terminal else 15), True
                line = f"{doing}: {done}{total}"
                sys.stderr.write(CLEAR_LINE + line if on_terminal else line + "\n")
                sys.stderr.flush()
            yield item
    finally:
        if shown and on_terminal:
            print(CLEAR_LINE, end="", file=sys.stderr, flush=True)
