"""The table of launches and waits in docs/gpu.md."""

import re
from collections import Counter

import pytest

from chainer_det.kernels.plug import use_kernels
from tests.stand_in.support import ledger
from tests.support import ROOT, build, write

pytestmark = pytest.mark.on_gpu

PLAIN = ["device=0", "model.pretrained=null", "data.train={type: Shapes, length: 12, size: 96}", "data.valid=null", "data.workers=0", "data.batch_size=2", "data.augment=[]", "extensions=null", "stop=[4,iteration]", "optimizer.lr=1e-9", "out=run"]  # fmt: skip
SSD = ["model.insize=512", "model.min_stride=8", "data.batch_size=1"]
# By the start of the row. The size of an input matters only where it adds layers.
STEPS = {
    "`ssd_resnet18` |": ("ssd_resnet18", SSD),
    "`ssd_resnet18` with im2col": ("ssd_resnet18", SSD),
    "`ssd_resnet18` with `mixed16`": ("ssd_resnet18", [*SSD, "precision=mixed16", "loss_scale=1"]),
    "`finetune`": ("finetune", ["model.insize=64", "model.min_stride=8"]),
    "SSD300": ("voc/ssd300", ["data.batch_size=1"]),
    "Faster R-CNN FPN": ("coco/faster_rcnn_fpn_resnet50", ["model.min_size=64", "train_chain={type: FPNTrainChain, n_rois: 16}"]),
}  # fmt: skip


@pytest.mark.parametrize("row", STEPS)
def test_a_step_launches_and_waits_as_documented(row, request):
    if "im2col" not in row:
        request.getfixturevalue("library")
    recipe, settings = STEPS[row]
    write("exp.yaml", f"extends: {recipe}")
    trainer = build(*PLAIN, *settings)
    for path, param in trainer.updater.get_optimizer("main").target.namedparams():
        param.array *= (
            0.01 if path.endswith(("conv1/conv/W", "conv3/bn/gamma")) else 1
        )  # No overflow.
    with use_kernels():
        for _ in range(2):
            with trainer.reporter.scope({}), ledger.recording() as entries:
                trainer.updater.update()
    counts = Counter(entry.kind for entry in entries)
    page = (ROOT / "docs/gpu.md").read_text()
    documented = re.search(rf"(?m)^\| {re.escape(row)}.*?(\d+) \| (\d+) \|$", page)
    assert documented and (counts["launch"], counts["sync"]) == tuple(
        map(int, documented.groups())
    ), counts
