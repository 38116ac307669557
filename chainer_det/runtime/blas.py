"""Shares BLAS's thread count, a setting of the whole process, among our threads.

The count changes how matrix products round. So a thread reserves the count that it needs while it
multiplies. Threads that need the same count run together, and the others wait in turn.
"""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Iterator

import threadpoolctl

_changed = threading.Condition()  # Guards everything below.
_defaults: dict[object, tuple[int, int]] = {}  # The thread and count of each `default_threads`.
_host_counts: list[int] = []  # What each library had before we changed it.
_count: int | None = None  # None while the host's counts are in force.
_set_by: int | None = None  # The thread that set it.
_n_reservations = 0
_waiting: collections.deque[object] = collections.deque()


@contextlib.contextmanager
def default_threads(count: int) -> Iterator[None]:
    """Set the count between reservations. If threads ask for different ones, the least is used."""
    key = object()
    try:
        with _changed:
            _defaults[key] = (threading.get_ident(), count)
            _return_to_default()
        yield
    finally:
        with _changed:
            _defaults.pop(key, None)
            _return_to_default()


@contextlib.contextmanager
def reserved_threads(count: int) -> Iterator[None]:
    """Keep the count at this value. The block must only compute, and must not reserve again."""
    global _n_reservations
    with _changed:
        if _waiting or (_n_reservations and _count != count):
            _wait_for_turn(count, first=False)
        _set_count(count)
        _n_reservations += 1
    try:
        yield
    finally:
        with _changed:
            _n_reservations -= 1
            _return_to_default()
            if _waiting:
                _changed.notify_all()


def _wait_for_turn(count: int, first: bool) -> None:
    ticket = object()
    _waiting.insert(0 if first else len(_waiting), ticket)
    try:
        _changed.wait_for(
            lambda: _waiting[0] is ticket and (_count == count or not _n_reservations)
        )
    finally:
        _waiting.remove(ticket)
        _changed.notify_all()


def _return_to_default() -> None:
    if not _n_reservations:
        newest_of_each_thread = dict(_defaults.values())
        _set_count(min(newest_of_each_thread.values(), default=None))


def _set_count(count: int | None) -> None:
    global _count, _set_by
    # Some builds of BLAS keep a count for each thread, so another thread's setting is not enough.
    if count == _count and _set_by == threading.get_ident():
        return
    if _count is None:
        _host_counts[:] = [library.num_threads for library in _libraries()]
    for library, host_count in zip(_libraries(), _host_counts):
        _let_any_thread_set(library)
        library.set_num_threads(count or host_count)
        _let_any_thread_set(library)
    _count, _set_by = count, threading.get_ident()


def _let_any_thread_set(library: threadpoolctl.LibController) -> None:
    """Work around threadpoolctl 3.8, which lets only the first thread set OpenBLAS's count."""
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread(force=True)


@functools.cache
def _libraries() -> list[threadpoolctl.LibController]:
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


def _before_fork() -> None:
    """Wait for threaded products to end: OpenBLAS stops its threads at a fork, and they hang."""
    _changed.acquire()
    _wait_for_turn(1, first=True)


def _after_fork_in_child() -> None:
    """Forget the parent's other threads."""
    global _changed, _n_reservations
    _changed, _n_reservations = threading.Condition(), 0
    _waiting.clear()
    for key, (thread, _) in list(_defaults.items()):
        if thread != threading.get_ident():
            del _defaults[key]


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _changed.release(),
    after_in_child=_after_fork_in_child,
)
