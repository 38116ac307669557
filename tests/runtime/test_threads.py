import math
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import threadpoolctl

from chainer_det.runtime import threads
from tests.support import write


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


def test_a_free_thread_takes_the_next_piece():
    seen, rest_is_done = [], threading.Event()

    def work(start, stop):
        if start == 0:
            assert rest_is_done.wait(20)
        seen.append((start, stop))
        if start == 3:
            rest_is_done.set()

    with threads.thread_budget(2):
        threads.parallel_pieces(10, 3, work)
    assert seen == [(6, 9), (9, 10), (3, 6), (0, 3)]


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


@pytest.mark.parametrize("failing_part", [0, 1, 2])
def test_an_error_is_raised_once_all_parts_have_ended(failing_part):
    ended = []

    def work(start, stop):
        if start == failing_part:
            raise KeyError(start)
        time.sleep(0.02)
        ended.append(start)

    with threads.thread_budget(3), pytest.raises(KeyError):
        threads.parallel_for(3, work)
    assert sorted([*ended, failing_part]) == [0, 1, 2]


def test_workers_are_reused_and_let_go_of_their_arrays():
    def run():
        array = np.zeros(2)
        threads.parallel_for(2, lambda i, j: array[i:j].fill(1))
        return weakref.ref(array)

    with threads.thread_budget(2):
        assert run()() is None
        n_threads = threading.active_count()
        for _ in range(50):
            run()
    assert threading.active_count() <= n_threads


def test_a_fork_waits_for_a_threaded_product_and_the_child_can_compute():
    multiplying, events = threading.Event(), []

    def multiply():
        with threads.thread_budget(2), threads.parallel_blas():
            multiplying.set()
            time.sleep(0.1)
            events.append("multiplied")

    with ThreadPoolExecutor(1) as other, threads.thread_budget(2):
        threads.parallel_for(2, lambda i, j: None)
        other.submit(multiply)
        assert multiplying.wait(20)
        if not (child := os.fork()):
            try:
                signal.alarm(20)
                with threads.serial_blas():
                    threads.parallel_for(2, lambda i, j: events.append(i))
            finally:
                os._exit(0 if set(events) == {"multiplied", 0, 1} else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, math.inf),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "500", "cpu,cpuacct/cpu.cfs_period_us": "1000"}, 1),
    ],
)
def test_a_containers_quota_is_read_from_either_version_of_cgroups(files, cores):
    for name, text in files.items():
        write(Path("cgroup", name), text + "\n")
    assert threads._container_quota(Path("cgroup")) == cores
