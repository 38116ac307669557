"""Decides how many threads a computation may use. Each calling thread has its own budget."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import cv2

from chainer_det.runtime import blas
from chainer_det.runtime.per_thread import PerThread, SharedChange
from chainer_det.runtime.world import Communicator, all_gather

USER_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")

# The budget is None outside `thread_budget`, and inside a part of a `parallel_for`.
_budget: PerThread[int | None] = PerThread(None)


def compute_threads(comm: Communicator) -> int:
    """Return the user's thread count, or else this rank's share of the cores it may run on.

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
    """Return how many threads a `parallel_for` that starts here would use."""
    return _budget.get() or 1


def limited_to(n_threads: int | None) -> contextlib.AbstractContextManager[None]:
    """For a thread that works for another. With None it spreads nothing and leaves BLAS alone."""
    return _budget.set(n_threads)


def serial_blas() -> contextlib.AbstractContextManager[None]:
    """Keeps BLAS on one thread, for kernels that spread their products with `parallel_for`."""
    return blas.reserved_threads(1) if _budget.get() else contextlib.nullcontext()


def parallel_blas() -> contextlib.AbstractContextManager[None]:
    """Keeps BLAS on this thread's budget, for Chainer's own matrix products."""
    budget = _budget.get()
    return blas.reserved_threads(budget) if budget else contextlib.nullcontext()


@contextlib.contextmanager
def _without_opencv_pool() -> Iterator[None]:
    """Turn OpenCV's thread pool off. Our images are small, and it does not survive a fork."""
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
    """Return the container's limit in cores, rounded up, from cgroup v2 or else v1."""
    for names in (
        ["cpu.max"],
        ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"],
        ["cpu,cpuacct/cpu.cfs_quota_us", "cpu,cpuacct/cpu.cfs_period_us"],
    ):
        with contextlib.suppress(OSError, ValueError):
            quota, period = " ".join((cgroups / name).read_text() for name in names).split()
            return math.inf if quota in ("max", "-1") else math.ceil(int(quota) / int(period))
    return math.inf
