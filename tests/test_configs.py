"""Each bundled config is built on small generated data, and takes a step."""

import numpy as np
import pytest

from chainer_det import build_trainer, load_config
from chainer_det.config.inheritance import bundled_configs
from chainer_det.kernels.plug import use_kernels
from chainer_det.training.timing.timeline import Timeline

SMALL = ["data.train={type: Shapes, length: 2}", "data.valid={type: Shapes, length: 1}"]
SMALL += ["data.batch_size=1", "data.workers=0", "model.pretrained=null"]
# The stop, and the rate after so many iterations.
RECIPES = {
    "voc/ssd300": (120_000, {79_999: 1e-3, 80_000: 1e-4, 100_000: 1e-5}),
    "voc/ssd512": (120_000, {79_999: 1e-3, 80_000: 1e-4, 100_000: 1e-5}),
    "voc/faster_rcnn_vgg16_voc07": (70_000, {49_999: 1e-3, 50_000: 1e-4}),
    "voc/faster_rcnn_vgg16_voc0712": (110_000, {79_999: 1e-3, 80_000: 1e-4}),
    "coco/faster_rcnn_fpn_resnet50": (
        90_000,
        {0: 0.02 / 3, 250: 0.04 / 3, 500: 0.02, 80_000: 2e-4},
    ),
    "voc/yolov2": (80_200, {500: 1e-3 / 16, 39_999: 1e-3, 40_000: 1e-4, 60_000: 1e-5}),
    "voc/yolov3": (50_200, {500: 1e-3 / 16, 39_999: 1e-3, 40_000: 1e-4, 45_000: 1e-5}),
    "coco/faster_rcnn_fpn_resnet101": (90_000, {59_999: 0.02, 60_000: 2e-3}),
}


@pytest.mark.parametrize("name", [name for name in bundled_configs() if name != "detr"])
def test_bundled_config(name):
    two_stage = ["model.min_size=96", "model.max_size=128"] if "rcnn" in name else []
    darknet = ["train_chain.sizes=[64]", "updater.accumulate=1"] if "voc/yolo" in name else []
    masks = ["data.train.masks=true", "data.valid.masks=true"] if "multitask" in name else []
    trainer = build_trainer(load_config(name, [*SMALL, *two_stage, *darknet, *masks]))
    optimizer = trainer.updater.get_optimizer("main")
    if name in RECIPES:
        setting, timeline = trainer.get_extension("lr_drop").setting, Timeline.of(trainer)
        rates = {t: pytest.approx(setting.value(timeline, t)) for t in RECIPES[name][1]}
        assert (timeline.length, rates) == RECIPES[name]
    if name.startswith("coco"):
        for path, param in optimizer.target.namedparams():
            frozen = any(part in path for part in ("base/conv1/", "base/res2/", "/bn/"))
            assert param.update_rule.enabled != frozen
    with use_kernels("fast"), trainer.reporter.scope(observed := {}):
        trainer.updater.update()
    assert observed["main/loss"] > 0
    assert {p.dtype for p in optimizer.target.params()} == {np.dtype("f")}
    learning = [p for p in optimizer.target.params() if p.update_rule.enabled and p.requires_grad]
    assert {p.grad.dtype for p in learning} == {np.dtype("f")}
