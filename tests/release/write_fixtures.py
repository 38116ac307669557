"""Has an installed release write the runs that later releases must still open.

    RELEASED_VENV/bin/python tests/release/write_fixtures.py COMMIT /project [NAME ...]

The second argument is an empty folder to work in; its path ends up in the saved configs. Each
archive holds a project, its run at iteration 4, and what the release made of that run.
"""

import contextlib
import io
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import surface
from PIL import Image

import chainer_det
from chainer_det.commands import main
from chainer_det.data import Shapes

COMMON = """\
stop: [4, iteration]
device: cpu
data:
  train: {type: VOC, root: photos}
  valid: {type: Holdout, fraction: 0.34}
  batch_size: 2
  workers: 0
  augment: [{type: RandomDistort}, {type: ScaleJitter}, {type: RandomFlip}]
optimizer: {type: MomentumSGD, lr: 1e-3}
updater: {type: StandardUpdater, moving_average: 0.9}
extensions:
  warmup: {type: Warmup, length: [5, iteration], start_factor: 0.5}
  validation: {type: DetectionVOCEvaluator, iou_thresh: 0.1, trigger: [2, iteration]}
  log: {type: LogReport, trigger: [1, iteration]}
"""
TINY = "backbone: {type: Tiny, width: 1}"
CONFIGS = {
    "anchor_free": COMMON
    + f"model: {{type: AnchorFree, {TINY}, insize: 64, window: auto, channels: 4, depth: 1}}\n"
    "tiles: 48\nthreshold: best\n",
    "finetune": "extends: finetune\n"
    + COMMON.replace("optimizer: {type: MomentumSGD, lr: 1e-3}", "optimizer: {eps: 1e-3}")
    + "  pictures: null\n  plot: null\n"
    + f"model: {{{TINY}, pretrained: null, insize: 64, channels: 4, depth: 1}}\n",
    "yolo": COMMON + f"model: {{type: YOLOv3, {TINY}, insize: 64, anchors: auto, channels: 2, "
    "depth: 1}\n",
    "multitask": COMMON.replace("root: photos", "root: photos, masks: true")
    + f"model: {{type: MultiTaskSSD, {TINY}, insize: 64, extra_channels: 4, mask_channels: 2}}\n",
    "classifier": COMMON.replace("DetectionVOCEvaluator, iou_thresh: 0.1", "Evaluator")
    + f"model: {{type: Classifier, {TINY}, insize: 32, multi_label: true}}\n",
}


def write_photos():
    """Two versions each of five photos, named as Roboflow does, with 14 bits in 16, and masks."""
    shapes = Shapes("fixture", 10, 64)
    for folder in ("JPEGImages", "Annotations", "SegmentationClass"):
        Path("photos", folder).mkdir(parents=True)
    names = shapes.label_names[:2]
    Path("photos/SegmentationClass/class_names.txt").write_text("\n".join(["_background_", *names]))
    for i in range(len(shapes)):
        name, record = f"{'abcde'[i // 2]}_jpg.rf.{i:032x}", shapes.record(i)
        grey = shapes.pixels(i)[..., 1].astype(np.uint16) << 6
        Image.fromarray(grey).save(f"photos/JPEGImages/{name}.png")
        mask, objects = np.zeros(record.size, np.uint8), ""
        for (y0, x0, y1, x1), label in zip(record.bbox.astype(int), record.label % 2):
            mask[y0:y1, x0:x1] = label + 1
            objects += (
                f"<object><name>{names[label]}</name><bndbox><xmin>{x0 + 1}</xmin>"
                f"<ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
            )
        Image.fromarray(mask).save(f"photos/SegmentationClass/{name}.png")
        Path(f"photos/Annotations/{name}.xml").write_text(f"<annotation>{objects}</annotation>")


def run(*args):
    sys.argv = ["chainer-det", *args]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(args) == 0
    return printed.getvalue()


def write_project(name):
    Path("exp.yaml").write_text(CONFIGS[name])
    write_photos()
    start = []
    if name == "anchor_free":  # Only a model that finds something gets a threshold.
        longer = ("stop=[200,iteration]", "extensions.validation.trigger=[1,run]")
        run("train", "exp.yaml", "out=start", "optimizer={type: Adam, lr: 0.02}", *longer)
        start = [f"weights={shutil.copy('start/model.npz', 'photos/start.npz')}"]
    run("train", "exp.yaml", "out=run", *start)
    Path("expected").mkdir()
    # On a copy, since `eval` saves a threshold in the run.
    shutil.copytree("run", "copy")
    Path("expected/scores.json").write_text(run("eval", "copy", "--json", "--out=scored"))
    if name != "classifier":
        shutil.move("scored/detections.json", "expected/scored.json")
    photo = str(min(Path("photos").rglob("*.png")))
    run("predict", "run", photo, "--out=found", "--threshold=0")
    shutil.move("found/detections.json", "expected/predicted.json")
    if name == "multitask":
        shutil.move(next(Path("found/masks").glob("*.png")), "expected/mask.png")
    shutil.copytree("run", "longer")
    run("train", "longer/config.yaml", "stop=[6,iteration]", "--resume", "latest")
    shutil.move("longer/model.npz", "expected/resumed.npz")
    shutil.move(max(Path("longer").glob("log*")), "expected/resumed_log.json")


def anonymous(member):
    return (
        None
        if "__pycache__" in member.name
        else member.replace(uname="", gname="", mtime=0, deep=False)
    )


if __name__ == "__main__":
    assert "site-packages" in chainer_det.__file__, "run this with an installed release"
    target = Path(__file__).absolute().parent / "fixtures" / sys.argv[1]
    scratch = Path(sys.argv[2])
    target.mkdir(parents=True, exist_ok=True)
    lines = (
        json.dumps([group, name, value]) + "\n"
        for group, entries in surface.describe().items()
        for name, value in entries.items()
    )
    (target / "surface.jsonl").write_text("".join(lines))
    for name in sys.argv[3:] or list(CONFIGS):
        (scratch / name).mkdir(parents=True)
        os.chdir(scratch / name)
        write_project(name)
        with tarfile.open(target / f"{name}.tar.xz", "w:xz") as archive:
            for part in ("exp.yaml", "photos", "run", "expected"):
                archive.add(part, filter=anonymous)
