"""One thread budget for the kernels, BLAS and OpenCV.

The kernels are single-threaded Numba functions and BLAS calls that `parallel_for` spreads over
one pool, so no two thread pools ever compete for the cores.
"""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import threadpoolctl

from chainer_det.runtime.world import Communicator, all_gather

USER_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")

_n_threads = 1
_task = threading.local()


def compute_threads(comm: Communicator) -> int:
    """This rank's threads: the user's setting, or else its share of the cores it may run on.

    Loader workers are left out on purpose: the thread count changes rounding, and they must not.
    """
    cores = _allowed_cores()
    everyone = all_gather(comm, (os.uname().nodename, cores))
    neighbours = [other for node, other in everyone if node == os.uname().nodename]
    for name in USER_SETTINGS:
        setting = os.environ.get(name, "").split(",")[0]
        if setting.isdecimal() and int(setting) > 0:
            return int(setting)
    share = len(cores) // sum(1 for other in neighbours if other & cores)
    return max(1, int(min(share, _container_quota() / len(neighbours))))


@contextlib.contextmanager
def thread_budget(n_threads: int) -> Iterator[None]:
    global _n_threads
    before, opencv_before = _n_threads, cv2.getNumThreads()
    _n_threads = n_threads
    cv2.setNumThreads(0)  # Images are small, and OpenCV's pool does not survive a fork.
    try:
        with _blas().limit(limits=n_threads):
            yield
    finally:
        _n_threads = before
        cv2.setNumThreads(opencv_before)


def available_threads() -> int:
    """How many threads a `parallel_for` that starts here would use."""
    return 1 if getattr(_task, "running", False) else _n_threads


def parallel_for(n_items: int, work: Callable[[int, int], object], min_items: int = 1) -> None:
    """Call `work(start, stop)` on equal parts of `range(n_items)`, one part a thread."""
    n_parts = min(available_threads(), n_items // max(min_items, 1))
    if n_parts <= 1:
        if n_items:
            work(0, n_items)
        return

    def run(part: int) -> None:
        _task.running = True
        try:
            work(n_items * part // n_parts, n_items * (part + 1) // n_parts)
        finally:
            _task.running = False

    others = [_pool(_n_threads - 1).submit(run, part) for part in range(1, n_parts)]
    try:
        run(0)
    finally:
        for other in others:
            other.result()


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    """For kernels that spread their matrix products with `parallel_for`."""
    libraries = _blas().lib_controllers if _n_threads > 1 else []
    for library in libraries:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library in libraries:
            library.set_num_threads(_n_threads)


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@functools.cache
def _pool(n_workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(n_workers, "kernel")


# A forked child inherits the pool without its threads.
os.register_at_fork(after_in_child=_pool.cache_clear)


def _allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _container_quota() -> float:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):  # No such file, or the quota "max".
        return math.inf
