import math
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import threadpoolctl

from chainer_det.runtime import threads
from tests.support import write

# Numba may load SciPy's BLAS later on, with which we never multiply.
BLAS = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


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


def test_blas_is_serial_inside_kernels_only():
    def blas():
        return {library.num_threads for library in BLAS}

    before = blas()
    with threads.thread_budget(2):
        with threads.serial_blas():
            assert blas() == {1}
        assert blas() == {2}
    assert blas() == before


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
