import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chainer_det.kernels.cpu.pool import Parallel, parallel_for
from chainer_det.runtime import threads


@Parallel
def _note(start, stop, thread, visits, lengths, takers):
    for i in range(start, stop):
        visits[i] += 1
        lengths[i], takers[i] = stop - start, thread


def noted(n_items, least, most=0):
    results = np.zeros((3, n_items), np.int64)
    _note(n_items, least, *results, most=most)
    return results


@given(st.integers(0, 300), st.integers(1, 40), st.integers(0, 9), st.integers(1, 9))
def test_a_kernel_covers_its_range_once_on_no_more_threads_than_help(n, least, most, n_threads):
    with threads.thread_budget(n_threads):
        visits, lengths, takers = noted(n, least, most)
    assert (visits == 1).all() and (takers < max(min(n_threads, n // least), 1)).all()
    assert (lengths <= most).all() if most else (lengths >= min(least, n)).all()


def test_no_piece_of_many_short_jobs_is_lost_or_late():
    with threads.thread_budget(4):
        assert all((noted(8 + job % 9, 1)[0] == 1).all() for job in range(5000))


def test_a_worker_sleeps_when_idle_and_wakes_for_the_next_job():
    together = threading.Barrier(2, timeout=20)
    with threads.thread_budget(2):
        parallel_for(2, lambda i, j: together.wait())

        def is_idle():
            before = time.process_time()
            time.sleep(0.1)
            return time.process_time() - before < 0.001

        assert any(is_idle() for _ in range(200))
        parallel_for(2, lambda i, j: together.wait())


def test_the_workers_and_pipes_of_a_thread_end_with_it():
    def compute():
        with threads.thread_budget(3):
            noted(9, 1)
        return set(threading.enumerate())

    compute()
    before, n_files = set(threading.enumerate()), len(os.listdir("/dev/fd"))
    with ThreadPoolExecutor(1) as other:
        started = other.submit(compute).result() - before
    assert len(started) == 3 and not any(thread.is_alive() for thread in started)
    assert len(os.listdir("/dev/fd")) <= n_files


def test_parallel_for_covers_the_range_once_and_does_not_nest():
    seen = []
    together = threading.Barrier(3, timeout=20)

    def work(start, stop):
        together.wait()
        parallel_for(stop - start, lambda i, j: seen.append((start + i, start + j)))

    with threads.thread_budget(3):
        parallel_for(10, work)
    assert sorted(seen) == [(0, 3), (3, 6), (6, 10)]


@pytest.mark.parametrize("failing_part", [0, 1, 2])
def test_an_error_is_raised_once_all_parts_have_ended(failing_part):
    ended = []

    def work(start, stop):
        if start == failing_part:
            raise KeyError(start)
        time.sleep(0.02)
        ended.append(start)

    with threads.thread_budget(3), pytest.raises(KeyError):
        parallel_for(3, work)
    assert sorted([*ended, failing_part]) == [0, 1, 2]


def test_workers_are_reused_and_let_go_of_their_arrays():
    def run():
        array = np.zeros(2)
        parallel_for(2, lambda i, j: array[i:j].fill(1))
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
        parallel_for(2, lambda i, j: None)
        other.submit(multiply)
        assert multiplying.wait(20)
        if not (child := os.fork()):
            try:
                signal.alarm(20)
                with threads.serial_blas():
                    parallel_for(2, lambda i, j: events.append(i))
            finally:
                os._exit(0 if set(events) == {"multiplied", 0, 1} else 1)
    assert os.waitpid(child, 0)[1] == 0
