import os
import threading
from types import SimpleNamespace

import pytest
import threadpoolctl

from chainer_det.runtime import threads


def ranks(*affinities):
    everyone = [(node or os.uname().nodename, set(cores)) for node, cores in affinities]
    return SimpleNamespace(
        size=len(everyone) + 1, mpi_comm=SimpleNamespace(allgather=lambda own: [own, *everyone])
    )


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ([("other node", range(8))], 8),
        ([(None, range(8))], 4),
        ([(None, range(8, 16))], 8),
        ([(None, range(8))] * 11, 1),
    ],
)
def test_ranks_share_the_cores_that_they_may_use(monkeypatch, others, expected):
    for name in threads.USER_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(threads, "_container_quota", lambda: 99)
    assert threads.compute_threads(ranks(*others)) == expected
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "3")
    assert threads.compute_threads(ranks(*others)) == 3


def test_parallel_for_covers_the_range_once_and_does_not_nest():
    seen = []
    together = threading.Barrier(3, timeout=20)

    def work(start, stop):
        together.wait()
        threads.parallel_for(stop - start, lambda i, j: seen.append((start + i, start + j)))

    with threads.thread_budget(3):
        threads.parallel_for(10, work)
    assert sorted(seen) == [(0, 3), (3, 6), (6, 10)]


def test_blas_is_serial_inside_kernels_only():
    def blas():
        return {
            p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas"
        }

    before = blas()
    with threads.thread_budget(2):
        with threads.serial_blas():
            assert blas() == {1}
        assert blas() == {2}
    assert blas() == before
