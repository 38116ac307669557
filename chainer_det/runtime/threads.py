"""How many threads a computation may use, and the pool that runs it on them.

The kernels are single-threaded Numba functions and BLAS calls that `parallel_for` spreads over
one pool, so no two thread pools compete for the cores. Each calling thread has its own budget.
"""

import contextlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import SimpleQueue

import cv2

from chainer_det.runtime import blas
from chainer_det.runtime.per_thread import PerThread, SharedChange
from chainer_det.runtime.world import Communicator, all_gather

USER_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")

Work = Callable[[int, int], object]
# The work, its start and stop, and where to put its error or None.
_Task = tuple[Work, int, int, SimpleQueue[BaseException | None]]

# None outside any budget, and inside a part of a `parallel_for`.
_budget: PerThread[int | None] = PerThread(None)
_idle_workers: list[SimpleQueue[_Task]] = []
# A forked child inherits the list, but not the threads.
os.register_at_fork(after_in_child=_idle_workers.clear)


def compute_threads(comm: Communicator) -> int:
    """This rank's threads: the user's setting, or else its share of the cores it may run on.

    The number of loader workers is ignored on purpose. The thread count changes rounding, and a
    run must give the same weights with any number of workers.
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
    """Within the block, what the calling thread computes is spread over this many threads."""
    with _budget.set(n_threads), blas.default_threads(n_threads), _serial_opencv:
        yield


def available_threads() -> int:
    """How many threads a `parallel_for` that starts here would use."""
    return _budget.get() or 1


def parallel_for(n_items: int, work: Work, min_items: int = 1) -> None:
    """Call `work(start, stop)` on equal parts of `range(n_items)`, one part a thread."""
    n_parts = min(available_threads(), n_items // max(min_items, 1))
    if n_parts <= 1:
        if n_items:
            work(0, n_items)
        return
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
    for part in range(1, n_parts):
        start, stop = n_items * part // n_parts, n_items * (part + 1) // n_parts
        _take_worker().put((work, start, stop, outcomes))
    try:
        with _budget.set(None):
            work(0, n_items // n_parts)
    finally:
        errors = [outcomes.get() for _ in range(1, n_parts)]
    for error in errors:
        if error is not None:
            raise error


def parallel_pieces(n_items: int, size: int, work: Work) -> None:
    """Call `work(start, stop)` on pieces of `size` items, which may be done by any thread.

    Each thread starts with its own part, whose inputs it has probably computed and still caches.
    Then it helps the others, from the ends of theirs.
    """
    starts = range(0, n_items, size)
    n_parts = min(available_threads(), len(starts))
    parts = [
        deque(starts[len(starts) * part // n_parts : len(starts) * (part + 1) // n_parts])
        for part in range(n_parts)
    ]

    def take_pieces(own: int, _: int) -> None:
        for take in (parts[own].popleft, *(part.pop for part in parts)):
            while True:
                try:
                    start = take()
                except IndexError:
                    break
                work(start, min(start + size, n_items))

    parallel_for(n_parts, take_pieces)


def serial_blas() -> contextlib.AbstractContextManager[None]:
    """Keeps BLAS on one thread, for kernels that spread their products with `parallel_for`."""
    return blas.reserved_threads(1) if _budget.get() else contextlib.nullcontext()


def parallel_blas() -> contextlib.AbstractContextManager[None]:
    """Keeps BLAS on this thread's budget, for Chainer's own matrix products."""
    budget = _budget.get()
    return blas.reserved_threads(budget) if budget else contextlib.nullcontext()


def _take_worker() -> SimpleQueue[_Task]:
    """The inbox of an idle worker, or of a new one."""
    try:
        return _idle_workers.pop()
    except IndexError:
        inbox: SimpleQueue[_Task] = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="kernel", daemon=True).start()
        return inbox


def _serve(inbox: SimpleQueue[_Task]) -> None:
    while True:
        work, start, stop, outcomes = inbox.get()
        outcome = None
        try:
            work(start, stop)
        except BaseException as error:
            outcome = error
        del work  # It refers to large arrays, which an idle worker must not keep alive.
        _idle_workers.append(inbox)
        outcomes.put(outcome)


@contextlib.contextmanager
def _without_opencv_pool() -> Iterator[None]:
    """Our images are small, and OpenCV's pool does not survive a fork."""
    before = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        cv2.setNumThreads(before)


_serial_opencv = SharedChange(_without_opencv_pool)


def _allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _container_quota(cgroups: Path = Path("/sys/fs/cgroup")) -> float:
    """The container's limit in cores, rounded up, from cgroup v2's file or else v1's two."""
    for names in (
        ["cpu.max"],
        ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"],
        ["cpu,cpuacct/cpu.cfs_quota_us", "cpu,cpuacct/cpu.cfs_period_us"],
    ):
        with contextlib.suppress(OSError, ValueError):
            quota, period = " ".join((cgroups / name).read_text() for name in names).split()
            return math.inf if quota in ("max", "-1") else math.ceil(int(quota) / int(period))
    return math.inf
