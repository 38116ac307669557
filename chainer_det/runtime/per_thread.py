"""Holds settings that each thread chooses for itself, in `with` blocks."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class PerThread(threading.local, Generic[T]):
    """A value that each thread sets on its own. Blocks may end in any order."""

    def __init__(self, default: T) -> None:
        self._default = self._value = default
        self._open_blocks: dict[object, T] = {}

    def get(self) -> T:
        """Return the value of this thread's newest open block, or else the default."""
        return self._value

    @contextlib.contextmanager
    def set(self, value: T) -> Iterator[None]:
        own, blocks, key = vars(self), self._open_blocks, object()  # Another thread may end it.
        own["_value"] = blocks[key] = value
        try:
            yield
        finally:
            del blocks[key]
            own["_value"] = next(reversed(blocks.values()), own["_default"])


class SharedChange:
    """A change to the whole process, kept for as long as any thread is in a `with` block on it.

    The first block to start enters `change()`, and the last one to end leaves it.
    """

    def __init__(self, change: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._change = change
        self._undo = contextlib.ExitStack()
        self._n_blocks = 0
        self._lock = lock = threading.RLock()
        # A child must not inherit the lock from a thread that it does not have.
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_blocks:
                self._undo.enter_context(self._change())
            self._n_blocks += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_blocks -= 1
            if not self._n_blocks:
                self._undo.close()
