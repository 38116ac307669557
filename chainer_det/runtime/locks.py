"""Locks files against other processes."""

from pathlib import Path

from filelock import BaseFileLock, FileLock


def process_lock(path: Path) -> BaseFileLock:
    """Return a lock that this process may take again from any thread, and that a kill releases."""
    return FileLock(path.resolve(), thread_local=False, is_singleton=True, fallback_to_soft=False)
