"""`finetune` and `finetune_large` as they are bundled, but small and without their downloads."""

import onnxruntime
import pytest

from chainer_det import load_detector
from tests import support
from tests.inference.test_export import assert_same_detections

SMALL = """\
extends: RECIPE
stop: [2, iteration]
device: cpu
model: {pretrained: null, insize: 96, window: 64}
data:
  train: {type: Shapes, length: 6, size: 96}
  batch_size: 2
  workers: 0
extensions:
  validation: null
  pictures: null
  plot: null
  log: {trigger: [1, iteration]}
  snapshot: {trigger: [1, iteration]}
"""


@pytest.fixture(params=["finetune", "finetune_large"], autouse=True)
def recipe(request):
    support.write("exp.yaml", SMALL.replace("RECIPE", request.param))


def test_a_run_resumes_and_exports(cli):
    fast = "optimizer.lr=1e-2"  # Untrained scores tie, and rounding then decides the suppression.
    support.train("run", fast)
    support.train("resumed", fast, resume="run/snapshot_iter_1")
    support.assert_same_run("run", "resumed")
    cli("export", "run", "--out", "model.onnx", "--threshold", 0.001)
    detector = load_detector("run")
    detector.score_thresh = 0.001
    assert_same_detections(onnxruntime.InferenceSession("model.onnx"), detector, 0.97)


@support.needs_mpi
def test_two_ranks_train_as_one_does():
    support.train("one")
    support.run_tool("train", "exp.yaml", "out=two", ranks=2)
    losses = support.logged("one", "main/loss")
    assert len(losses) == 2
    assert support.logged("two", "main/loss") == pytest.approx(losses, 1e-2)
