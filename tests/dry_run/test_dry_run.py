"""The real CuPy and NVRTC, over a GPU that does nothing."""

import json
import subprocess
import sys

import chainer
import numpy as np
import pytest

from chainer_det import load_detector
from chainer_det.kernels.plug import use_kernels
from tests.support import MODELS, ROOT, experiment, logged, train

if "idle_gpu" not in sys.modules:
    pytest.skip("needs the real CuPy: run `make test-dry-run`", allow_module_level=True)

import counts
import cupy
import idle_gpu


@pytest.mark.parametrize("precision", ["float32", "mixed16"])
@pytest.mark.parametrize("family", MODELS)
def test_a_family_compiles_steps_and_predicts(family, precision, caplog):
    experiment(family)
    with idle_gpu.counting() as counted:
        train("run", "device=0", f"precision={precision}", "stop=[4,iteration]")
        load_detector("run", device=0).predict([np.zeros((3, 50, 70), "f")])
    assert logged("run", "iteration") == [2, 4] and "cuDNN" not in caplog.text
    names = " ".join({launch.name for launch in counted.kernels})
    assert ("float16" in names) == (precision == "mixed16")
    assert "momentum" in names


def test_the_docs_give_the_counts():
    documented = counts.TABLE.search(counts.PAGE.read_text())[0]
    assert documented == counts.table(), "`make gpu-counts` rewrites the table"


def test_sums_over_few_channels_still_fill_the_gpu():
    x = chainer.Variable(cupy.zeros((1, 3, 256, 256), "f"))
    layers = chainer.Sequential(
        chainer.links.Convolution2D(3, 16, 1), chainer.links.BatchNormalization(16)
    ).to_device("@cupy:0")
    with use_kernels(), idle_gpu.counting() as counted:
        y = layers(x)
        y.grad = y.array
        y.backward()
    blocks = [np.prod(k.grid) for k in counted.kernels if k.name == "channel_pieces"]
    assert len(blocks) == 3 and min(blocks) >= idle_gpu.N_MULTIPROCESSORS
    stock = ("cupy_sum", "cupy_mean", "cupy_var")
    assert not [launch for launch in counted.kernels if launch.name.startswith(stock)]


def test_each_kind_of_work_is_counted():
    with idle_gpu.counting() as counted:
        x = cupy.asarray(np.ones((3, 3), "f"))
        (x.dot(x) + 1).copy().get()
    assert (counted.uploads, counted.launches, counted.waits) == (1, 3, 1)


def test_faulty_source_and_a_faulty_grid_are_refused():
    with pytest.raises(cupy.cuda.compiler.CompileException, match="missing"):
        cupy.ElementwiseKernel("", "float32 y", "y = missing()")(cupy.empty(1, "f"))
    kernel = cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing")
    with pytest.raises(ValueError, match="CUDA would refuse"), idle_gpu.counting():
        kernel((1, 1 << 16), (1,), ())


def test_host_time_compares_two_copies():
    script = ROOT / "benchmarks" / "host_time.py"
    arguments = ["--json", "--only", "finetune", "--turns", "1", "--against", ROOT]
    report = json.loads(subprocess.check_output([sys.executable, script, *arguments]))["finetune"]
    assert report["ratio"] == pytest.approx(report["ms"] / report["other"]["ms"])
    assert report["ms"] > 0 and report["launches"] == report["other"]["launches"] > 100
