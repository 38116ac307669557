"""benchmarks/gpu.py: its verdicts on made-up cases, and its real cases on the stand-in for CuPy."""

import json
import os
import time

import pytest

from benchmarks import gpu
from chainer_det.registry import FAMILIES
from tests.support import needs_mpi, write

WITH_CUDNN = """\
import cudnn_on_cpu
from chainer_det.runtime import cuda_libraries
cuda_libraries.load = lambda name: cudnn_on_cpu.library()
"""
WITHOUT_CUDNN = """\
import ctypes
from chainer_det.runtime import cuda_libraries
cuda_libraries.load = lambda name: ctypes.CDLL("./no_cudnn_here.so")
"""
WRONG_GRADIENTS = """\
from chainer_det.kernels.gpu import convolution
right = convolution.weight_gradient
convolution.weight_gradient = lambda *args: (1.5 * right(*args)[0],)
"""
OURS = 'print(\'{"seconds": 2, "parameters": 100}\')'


@pytest.fixture
def benchmark(capsys):
    def run(*arguments):
        status = gpu.main(["--json", *arguments])
        report = json.loads(capsys.readouterr().out)
        failures = {name: found["failure"] for name, found in report.items() if "failure" in found}
        assert status == bool(failures)
        return report, failures

    return run


@pytest.fixture
def made_up(tmp_path, monkeypatch):
    """Puts the given programs in place of the real cases."""
    monkeypatch.setattr(gpu, "HERE", tmp_path)
    return lambda **programs: [write(f"speed_cases/{n}.py", text) for n, text in programs.items()]


@pytest.fixture
def at_start(tmp_path, monkeypatch):
    """Runs the given code as each case's process starts, on the stand-in."""
    pytest.importorskip("tests.stand_in.support")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    return lambda code: write("site/sitecustomize.py", code)


def test_cases_that_crash_hang_or_print_nonsense_hide_no_other(benchmark, made_up):
    faults = {"quickstart": "time.sleep(60)", "communicator": "1 / 0", "family": "print('oh')"}
    program = f"import sys, time; print('{{}}'); exec({faults}.get(sys.argv[1], ''))"
    made_up(checks=program, ours=OURS, pytorch=OURS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "SECONDS_A_CHECK", 2)
        report, failures = benchmark()
    assert report.keys() - failures.keys() == {*gpu.RECIPES, *gpu.TIMINGS}
    assert len(failures) == 2 + len(FAMILIES)
    assert "no result" in failures["quickstart"] and "ZeroDivision" in failures["communicator"]


def test_the_verdict_comes_in_time_even_if_every_case_hangs(benchmark, made_up):
    made_up(checks="import time; time.sleep(60)", ours="import time; time.sleep(60)")
    started = time.monotonic()
    report, failures = benchmark("--seconds", "1")
    assert time.monotonic() - started < 5
    assert report.keys() == failures.keys() == {*gpu.checks(small=False), *gpu.TIMINGS}


@pytest.mark.parametrize(
    ("ours", "pytorch", "failure"),
    [
        (OURS, OURS.replace("2", "3"), None),
        (OURS, "raise ModuleNotFoundError(\"No module named 'torch'\")", None),
        (OURS, OURS.replace("2", "1"), "below 1.0 times"),
        (OURS, OURS.replace("100", "90"), "the networks differ"),
        (OURS, "raise MemoryError", "PyTorch: "),
        (f"import logging; logging.warning('{gpu.FALLBACK}'); {OURS}", OURS, "cuDNN is not used"),
    ],
)
def test_the_verdict_on_a_timing(benchmark, made_up, ours, pytorch, failure):
    made_up(ours=ours, pytorch=pytorch)
    _, failures = benchmark("--only", "finetune_step")
    assert failure in failures["finetune_step"] if failure else not failures


@needs_mpi
@pytest.mark.on_gpu
def test_the_real_cases_pass(benchmark, at_start):
    at_start(WITH_CUDNN)
    cases = [name for name in gpu.checks(small=True) if name not in gpu.RECIPES]
    report, failures = benchmark("--small", "--only", *cases, "finetune_step")
    assert not failures and report["finetune_step"]["chainer_det"]["seconds"] > 0
    compared = [found for found in report.values() if "mixed16" in found]
    assert len(compared) == len(FAMILIES)
    assert all(r["mixed16"]["gradient_error"] > r["float32"]["gradient_error"] for r in compared)


@pytest.mark.on_gpu
@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        (WITHOUT_CUDNN, ["fell back from cuDNN", "cuDNN is not used", "no_cudnn_here"]),
        (WITH_CUDNN + WRONG_GRADIENTS, ["float32 does not agree", "mixed16 does not agree"]),
    ],
    ids=["fallback", "wrong gradients"],
)
def test_a_real_fault_fails(benchmark, at_start, fault, messages):
    at_start(fault)
    _, failures = benchmark("--only", "family:YOLO")
    assert all(message in failures["family:YOLO"] for message in messages), failures
