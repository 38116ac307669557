import json
import subprocess
import sys

import pytest

from chainer_det.runtime.device import count_gpus
from tests.support import ROOT, needs_mpi


def benchmark(*arguments):
    done = subprocess.run(
        [sys.executable, ROOT / "benchmarks" / "gpu.py", "--json", *arguments],
        capture_output=True,
        text=True,
    )
    return done.returncode, json.loads(done.stdout)


@needs_mpi
def test_every_part_runs_on_a_cpu():
    status, report = benchmark("--device", "cpu", "--peer-python", "false")
    assert status == 0 and len(report) == 5, report
    assert (
        report["fpn_step"]["chainer_det"]["seconds"] > 0
        and "absent" in report["fpn_step"]["notice"]
    )


@pytest.mark.skipif(count_gpus()[0] > 0, reason="there is a GPU")
def test_a_failed_part_does_not_hide_the_next():
    status, report = benchmark("--only", "quickstart", "communicator")
    assert status == 1
    assert ["GPU 0 cannot be used" in part["failure"] for part in report.values()] == [True, True]
