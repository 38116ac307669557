import threading

import numpy as np
import pytest

from chainer_det import load_detector
from chainer_det.runtime import gpu_settings
from tests.stand_in.support import cupy
from tests.support import (
    ALL_MODELS,
    MODELS,
    arrays,
    assert_same_arrays,
    assert_same_run,
    classifier,
    experiment,
    logged,
    needs_mpi,
    run_tool,
    train,
    write,
)

pytestmark = pytest.mark.on_gpu

SHORT = ("stop=[2,iteration]", "optimizer.lr=1e-3", "extensions.log.trigger=[1,iteration]", "hooks=[{type: GradientClipping, threshold: 5}]", "updater={type: StandardUpdater, moving_average: 0.9}")  # fmt: skip

OWN = """\
import chainer, numpy
from chainermn.communicators import _memory_utility

def only_host_memory():
    stock = _memory_utility.array_to_buffer_object
    def check(array, *more):
        assert isinstance(array, numpy.ndarray), "MPI got a GPU's memory"
        return stock(array, *more)
    _memory_utility.array_to_buffer_object = check
    return lambda trainer: None

class Lazy(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.fc = chainer.links.Linear(3)

    def forward(self, x):
        return self.fc(chainer.functions.dropout(x))
"""


def assert_alike(first, second, tolerance=5e-4):
    assert_same_arrays(arrays(f"{first}/model.npz"), arrays(f"{second}/model.npz"), tolerance)
    np.testing.assert_allclose(
        logged(first, "main/loss"), logged(second, "main/loss"), 10 * tolerance
    )


@pytest.mark.parametrize("family", ALL_MODELS)
def test_a_family_trains_as_on_the_cpu_and_moves_between_them(family, library):
    experiment(family)
    train("cpu", *SHORT)
    train("gpu", *SHORT, "device=0")
    assert_alike("cpu", "gpu")
    train("to_gpu", *SHORT, "device=0", resume="cpu/snapshot_iter_1")
    train("to_cpu", *SHORT, resume="gpu/snapshot_iter_1")
    assert_alike("to_gpu", "to_cpu")
    train("again", *SHORT, "device=0", resume="gpu/snapshot_iter_1")
    assert_same_run("gpu", "again")
    train("half", *SHORT, "device=0", "precision=mixed16", "loss_scale=32")
    assert_alike("gpu", "half", 5e-3)


@needs_mpi
@pytest.mark.parametrize(
    ("family", "communicator"),
    [*((name, "pure_nccl") for name in MODELS), ("ssd", "non_cuda_aware")],
)
def test_two_gpus_agree_with_one_cpu(family, communicator):
    experiment(family)
    write("own.py", OWN)
    train("one", *SHORT)
    check = "extensions.check={type: own.py:only_host_memory, ranks: all}"
    more = ("device=0", f"communicator={communicator}", check, "out=two")
    run_tool("train", "exp.yaml", *SHORT, *more, ranks=2)
    assert_alike("one", "two")


@needs_mpi
def test_flat_is_refused_where_mpi_cannot_read_a_gpu():
    output = run_tool("train", experiment(), "device=0", "communicator=flat", ranks=2, status=2)
    assert "use auto or non_cuda_aware" in output


def test_the_seed_decides_lazy_weights_and_dropout():
    classifier()
    write("own.py", OWN)
    for out, seed in (("first", 1), ("again", 1), ("other", 2)):
        train(out, "device=0", "model={type: own.py:Lazy}", f"seed={seed}")
    assert_same_run("first", "again")
    assert not np.allclose(*(arrays(f"{out}/model.npz")["fc/W"] for out in ("first", "other")))


def test_a_detector_computes_on_its_own_gpu_with_its_own_settings(library, monkeypatch):
    train("run", "stop=[1,iteration]", "gpu={autotune: true, workspace_mb: 3}")
    monkeypatch.setattr(gpu_settings, "_of_process", gpu_settings.GPUSettings())
    image = np.random.default_rng(0).uniform(0, 255, (3, 64, 64)).astype("f")
    scores = []

    def predict(detector):
        detector.score_thresh = 0.01
        scores.append(np.sort(detector.predict([image])[2][0])[-5:])

    predict(load_detector("run", device="cpu"))
    with cupy.cuda.Device(0):
        thread = threading.Thread(target=predict, args=[load_detector("run", device=1)])
    thread.start()  # Its current GPU is 0.
    thread.join()
    np.testing.assert_allclose(*scores, 1e-3)
    assert len(scores[0]) == 5 and set(library.searches) == {3 << 20}
