"""Shows the progress of long scans on standard error."""

import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TextIO, TypeVar

from tqdm import tqdm

from chainer_det.runtime.world import launched_as, under_open_mpi

T = TypeVar("T")


class Bar(tqdm):
    """A bar that starts no thread and makes no semaphore, since loader workers are forked."""

    monitor_interval = 0

    def __init__(self, *args: Any, **options: Any) -> None:
        # Some terminals report a size of 0, at which tqdm would show nothing.
        columns, rows = shutil.get_terminal_size()
        options.update(leave=False, miniters=1, ncols=columns - 1, nrows=rows)
        super().__init__(*args, **options)


Bar.set_lock(threading.RLock())


def is_terminal(stream: TextIO) -> bool:
    """Return whether a person sees `stream`.

    Open MPI gives its ranks a terminal even when its own output goes to a file.
    """
    return stream.isatty() and not under_open_mpi()


def progress(items: Iterable[T], doing: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, and show progress if that takes long.

    A terminal gets a bar, and a batch job's log a plain line now and then.
    """
    total = len(items) if isinstance(items, Sized) else total
    if launched_as()[0] != 0:
        yield from items
    elif is_terminal(sys.stderr):
        yield from Bar(items, doing, total, delay=2)
    else:
        of_all = f"/{total}" if total else ""
        due = time.monotonic() + 6
        for done, item in enumerate(items):
            if time.monotonic() > due:
                due = time.monotonic() + 15
                print(f"{doing}: {done}{of_all}", file=sys.stderr, flush=True)
            yield item
