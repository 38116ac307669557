"""A recipe's step and prediction through the public interface, so that any release can run them."""

import functools
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import chainer_det
from chainer_det.kernels.plug import use_kernels
from chainer_det.runtime.allocator import keep_freed_memory
from speed_cases import common
from speed_cases.common import Result

SETTINGS = ["device=cpu", "model.pretrained=null", "extensions=null", "data.valid=null", "out=run"]
SETTINGS += ["data.train={type: CSV, annotations: boxes.csv}", "stop=[10000,iteration]"]
AS_IN_PYTORCH = ["data.augment=[]", "data.workers=0"]
# The number and size of the images, and the settings. `photos` is what `auto` chooses for those.
WORK = {
    "photos": ((8, 480, 640), ["model={insize: 512, window: 256, min_stride: 8}", "tiles=null"]),
    "windows": (
        (8, 256, 256),
        [
            "model={insize: 256, window: 256, min_stride: 8}",
            "tiles=null",
            *AS_IN_PYTORCH,
            *common.ONE_STAGE,
        ],
    ),
    "ssd": (
        (8, 320, 320),
        [
            "model={insize: 320, min_stride: 8, anchor_size: 24, aspect_ratios: [2]}",
            *("data.batch_size=8", *AS_IN_PYTORCH),
        ],
    ),
}


def trainer_for(config: str, work: str, *more: str) -> Any:
    """The images are bitmaps, which cost almost nothing to decode."""
    shape, settings = WORK[work]
    rows: list[str] = []
    for number, (pixels, bbox, _) in enumerate(common.examples(*shape)):
        Image.fromarray(pixels).save(f"{number}.bmp")
        for top, left, bottom, right in bbox.astype(int):
            label = len(rows) % common.N_CLASSES
            rows.append(f"{number}.bmp,{left},{top},{right},{bottom},c{label}\n")
    Path("boxes.csv").write_text("".join(rows))
    overrides = [*SETTINGS, *settings, f"optimizer.lr={common.LR}", *more]
    return chainer_det.build_trainer(chainer_det.load_config(config, overrides))


def update(trainer: Any) -> None:
    with trainer.reporter.scope({}):
        trainer.updater.update()


def step(config: str, work: str, repeats: str) -> Result:
    trainer = trainer_for(config, work)
    with use_kernels("fast", common.N_THREADS):
        result = common.median_seconds(functools.partial(update, trainer), int(repeats), 4)
    trainer.updater.finalize()
    params = trainer.updater.get_optimizer("main").target.params()
    return result | {"parameters": sum(p.size for p in params if p.requires_grad)}


def shares(config: str, work: str, repeats: str) -> Result:
    """Times each kernel of a step on one thread, and notes how many threads it could use."""
    from chainer_det.kernels.cpu import pool

    trainer, call, run = trainer_for(config, work), pool.Parallel.__call__, pool._run
    widths: list[int] = []
    times: list[float] = []

    def noting_call(kernel: Any, n_items: int, least: int, *arguments: Any, **named: Any) -> None:
        widths.append(max(n_items // least, 1))
        call(kernel, n_items, least, *arguments, **named)

    def timed_run(*arguments: Any) -> None:
        started = time.perf_counter()
        run(*arguments)
        times.append(time.perf_counter() - started)

    pool.Parallel.__call__, pool._run = noting_call, timed_run  # type: ignore[method-assign,assignment]
    with use_kernels("fast", 1):
        for _ in range(4):
            update(trainer)
        del widths[:], times[:]
        started = time.perf_counter()
        for _ in range(int(repeats)):
            update(trainer)
        total = time.perf_counter() - started
    trainer.updater.finalize()
    width, share = np.array(widths), np.array(times) / total
    # A kernel of so many pieces takes as long as the thread that gets the most.
    gains = {n: 1 / (1 - share.sum() + share @ (-(-width // n) / width)) for n in (2, 8, 32)}
    spread = {"serial_share": 1 - share[width > 1].sum(), "estimated_gain": gains}
    return spread | {"hand_overs": int((width > 1).sum()) // int(repeats)}


def export(config: str) -> Result:
    """Leaves an untrained run and its export, with a threshold that 30 detections reach."""
    from chainer_det.commands import main

    trainer_for(config, "photos", "stop=[1,iteration]", "optimizer.lr=1e-9").run()
    detector = chainer_det.load_detector("run", device="cpu")
    detector.score_thresh = 0.01
    threshold = float(np.sort(detector.predict([photo()])[2][0])[-30])
    if main(["export", "run", "--out", "model.onnx", "--threshold", str(threshold)]):
        raise SystemExit("the export failed")
    return {"threshold": threshold}


def photo() -> np.ndarray:
    return common.examples(1, 480, 640)[0][0].transpose(2, 0, 1).astype(np.float32)


def predict(threshold: str, repeats: str) -> Result:
    detector, image = chainer_det.load_detector("run", device="cpu"), photo()
    detector.score_thresh = float(threshold)
    result = common.median_seconds(lambda: detector.predict([image]), int(repeats), 3)
    return result | {"detections": len(detector.predict([image])[2][0])}


def onnx_predict(repeats: str) -> Result:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = common.N_THREADS
    session = onnxruntime.InferenceSession("model.onnx", options)
    run = functools.partial(session.run, None, {session.get_inputs()[0].name: photo()})
    return common.median_seconds(run, int(repeats), 3) | {"detections": len(run()[0])}


def recipes() -> Result:
    from chainer_det.config.inheritance import find_config

    return {name: str(find_config(name)) for name in ("finetune", "ssd_resnet18")}


if __name__ == "__main__":
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] in ("step", "shares"):  # The others share the caller's folder.
            os.chdir(scratch)
        cases = (step, shares, export, predict, onnx_predict, recipes)
        common.serve({case.__name__: case for case in cases})
