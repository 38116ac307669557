"""Counts the launches and waits of one training step, for the table in docs/gpu.md.

`make gpu-counts` runs this, which rewrites that table.
"""

import re
import tempfile
from pathlib import Path

import idle_gpu

import chainer_det
from chainer_det.kernels.plug import use_kernels

PAGE = Path(__file__).parents[2] / "docs" / "gpu.md"
TABLE = re.compile(r"(?m)^\| Recipe \| Launches .*\n(\|.*\n)+")
HEADER = "| Recipe | Launches | Waits | Launches with `mixed16` | Waits with `mixed16` |\n"

SETTINGS = ["device=0", "model.pretrained=null", "extensions=null", "stop=[100,iteration]"]
SETTINGS += ["data.train={type: Shapes, length: 32, size: 320}", "data.valid=null"]
SETTINGS += ["data.workers=0", "data.batch_size=4", "data.augment=[]"]
RECIPES = {
    "finetune": ["model.insize=448", "model.window=256", "model.min_stride=8", "tiles=null"],
    "ssd_resnet18": ["model.insize=320", "model.min_stride=8"],
    "yolov3_resnet18": ["model.insize=320"],
    "multitask_resnet18": ["model.insize=320", "model.min_stride=8", "data.train.masks=true"],
    "faster_rcnn_resnet18": ["model.min_size=320", "model.min_stride=8"],
    "voc/ssd300": [],
}
N_STEPS = 6  # The last is counted. The first ones also set things up.


def count_step(recipe, *settings):
    with tempfile.TemporaryDirectory() as out, use_kernels():
        config = chainer_det.load_config(
            recipe, [*SETTINGS, *RECIPES[recipe], *settings, f"out={out}"]
        )
        trainer = chainer_det.build_trainer(config)
        for _ in range(N_STEPS):
            with trainer.reporter.scope({}), idle_gpu.counting() as counts:
                trainer.updater.update()
        trainer.updater.finalize()
    return counts


def table():
    lines = [HEADER, "|---|---|---|---|---|\n"]
    for recipe in RECIPES:
        steps = [count_step(recipe, f"precision={name}") for name in ("float32", "mixed16")]
        cells = [f"`{recipe}`", *(f"{step.launches} | {step.waits}" for step in steps)]
        lines.append(f"| {' | '.join(cells)} |\n")
    return "".join(lines)


if __name__ == "__main__":
    print(counted := table())
    PAGE.write_text(TABLE.sub(counted, PAGE.read_text()))
