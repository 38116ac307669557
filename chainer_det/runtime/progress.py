"""Progress of long scans, on standard error."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

from chainer_det.runtime.world import launched_as

T = TypeVar("T")

tqdm.monitor_interval = 0  # Its monitor thread would be alive when the loader forks.


def progress(items: Iterable[T], doing: str, total: int | None = None) -> Iterable[T]:
    """Silent for the first seconds. A batch log gets a plain line now and then."""
    if launched_as()[0] != 0:
        return items
    if sys.stderr.isatty():
        return tqdm(items, doing, total, leave=False, delay=2)
    return tqdm(items, doing, total, file=_Lines(), delay=5, mininterval=5, ncols=0)


class _Lines:
    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        """`write` has flushed."""
