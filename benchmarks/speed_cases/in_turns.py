"""Cases whose two sides take turns, so that a machine's drift reaches both alike."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from chainer_det import build_trainer, load_config, load_detector
from chainer_det.kernels.plug import use_kernels
from chainer_det.runtime.allocator import keep_freed_memory
from speed_cases import common
from speed_cases.common import Result
from speed_cases.ours import InMemory, trainer_of

N_FILES = 100_000
# What `auto` chooses for everyday photos of 640x480.
SSD = "model={insize: 512, min_stride: 8, anchor_size: 24, aspect_ratios: [2]}"
ANCHOR_FREE = "model={insize: 512, window: 256, min_stride: 8}"
ONE_STEP = ["device=cpu", "stop=[1,iteration]", "data.batch_size=1", "data.workers=0"]
ONE_STEP += ["extensions=null", "data.valid=null"]
VOC_OBJECT = """<object><name>class {}</name><difficult>0</difficult><bndbox>
<xmin>{}</xmin><ymin>5</ymin><xmax>50</xmax><ymax>40</ymax></bndbox></object>"""


def in_turns(repeats: int, rest: float = 0, **sides: Callable[[], object]) -> Result:
    """`rest` lets one side's threads stop spinning before the other starts."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats + 2):
        for name, work in sides.items():
            time.sleep(rest)
            started = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(values[2:]) for name, values in times.items()}


def command(python: str, *arguments: object) -> None:
    subprocess.run([python, "-m", "chainer_det", *map(str, arguments)], check=True)


def threads(recipe: str, model: str, repeats: int, _: str) -> Result:
    """A worker prepares the batches, as in the recipes."""
    with use_kernels():
        trainer = trainer_of(recipe, InMemory(4, 480, 640), model, "data.workers=1")

    def step(n_threads: int) -> None:
        with use_kernels("fast", n_threads), trainer.reporter.scope({}):
            trainer.updater.update()

    times = in_turns(
        repeats, chainer_det=lambda: step(common.N_THREADS), one_thread=lambda: step(1)
    )
    trainer.updater.finalize()
    return times


def make_run(python: str) -> np.ndarray:
    """Writes an untrained `ssd_resnet18` to `run`, and returns the pixels of `image.jpg`."""
    settings = ["data.train={type: Shapes, length: 2}", "model.pretrained=null", "out=run"]
    command(python, "train", "ssd_resnet18", SSD, "optimizer.lr=1e-9", *settings, *ONE_STEP)
    pixels = common.examples(1, 480, 640)[0][0]
    Image.fromarray(pixels).save("image.jpg")
    return pixels


def onnx_predict(_: str) -> Result:
    import onnxruntime

    img = make_run(sys.executable).transpose(2, 0, 1).astype(np.float32)
    detector = load_detector("run", device="cpu")
    # Random weights give any scores. A real image has a few dozen detections.
    detector.score_thresh = 0.01
    detector.score_thresh = float(np.sort(detector.predict([img])[2][0])[-30])
    command(
        sys.executable, "export", "run", "--out", "m.onnx", "--threshold", detector.score_thresh
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = common.N_THREADS
    session = onnxruntime.InferenceSession("m.onnx", options)
    return in_turns(
        25,
        0.1,
        chainer_det=lambda: detector.predict([img]),
        onnxruntime=lambda: session.run(None, {session.get_inputs()[0].name: img}),
    )


def predict_process(other_python: str) -> Result:
    make_run(other_python)
    arguments = ("predict", "run", "image.jpg", "--threshold", 0.9999, "--out")
    return in_turns(
        7,
        chainer_det=lambda: command(sys.executable, *arguments, "ours"),
        other_install=lambda: command(other_python, *arguments, "other"),
    )


def rescan(kind: str, _: str) -> Result:
    """Building a trainer on small images with three boxes each, and then again."""
    os.environ["XDG_CACHE_HOME"] = os.path.abspath("cache")
    for folder in ("data/images", "data/labels"):
        os.makedirs(folder)
    Path("data/data.yaml").write_text("train: images\nnames: [a, b, c]")
    Image.fromarray(common.examples(1, 48, 64)[0][0]).save("image.jpg")
    image = Path("image.jpg").read_bytes()
    for i in range(N_FILES):
        Path(f"data/images/{i:06}.jpg").write_bytes(image)
        if kind == "VOC":
            objects = "".join(VOC_OBJECT.format(k, 1 + (i + k) % 40) for k in range(3))
            size = "<size><width>64</width><height>48</height></size>"
            Path(f"data/labels/{i:06}.xml").write_text(f"<annotation>{size}{objects}</annotation>")
        else:
            rows = (f"{k} 0.5 0.5 0.{100 + (i + k) % 800} 0.25\n" for k in range(3))
            Path(f"data/labels/{i:06}.txt").write_text("".join(rows))
    time.sleep(3)  # Files that have only just changed are not remembered.
    node = "{type: VOC, root: data}" if kind == "VOC" else "{type: YOLO, data: data/data.yaml}"

    def seconds(data: str, out: str) -> float:
        started = time.perf_counter()
        build_trainer(load_config("quickstart", [f"data.train={data}", f"out={out}", *ONE_STEP]))
        return time.perf_counter() - started

    seconds("{type: Shapes}", "warm")
    return {"first_scan": seconds(node, "first"), "chainer_det": seconds(node, "again")}


if __name__ == "__main__":
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        common.serve(
            {
                "ssd_resnet18_threads": functools.partial(threads, "ssd_resnet18", SSD, 7),
                "finetune_threads": functools.partial(threads, "finetune", ANCHOR_FREE, 15),
                "onnx_predict": onnx_predict,
                "predict_process": predict_process,
                "voc_rescan": functools.partial(rescan, "VOC"),
                "yolo_rescan": functools.partial(rescan, "YOLO"),
            }
        )
