"""chainer_det, through its own builder, loader and updater."""

import itertools
import os
import tempfile
import time
from typing import Any

import numpy as np

from chainer_det.builder import trainer as build
from chainer_det.builder.auto import settle_auto
from chainer_det.builder.context import Context
from chainer_det.builder.resolving import Resolved
from chainer_det.data import VOC, Record
from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.images import to_chw
from chainer_det.data.splits import Splits
from chainer_det.kernels.plug import use_kernels
from chainer_det.metrics.coco import coco_scores
from chainer_det.runtime.allocator import keep_freed_memory
from chainer_det.schema import load_config
from chainer_det.structures.samples import Prediction
from chainer_det.training.evaluators.predictions import DetectionVOCEvaluator
from speed_cases import common
from speed_cases.common import Result


class InMemory(DetectionDataset):
    label_names = tuple(map(str, range(common.N_CLASSES)))

    def __init__(self, n: int, height: int, width: int) -> None:
        self._examples = common.examples(n, height, width)

    def __len__(self) -> int:
        return len(self._examples)

    def record(self, i: int) -> Record:
        pixels, bbox, label = self._examples[i]
        return Record.of_plain_boxes(i, (pixels.shape[0], pixels.shape[1]), bbox, label)

    def pixels(self, i: int) -> np.ndarray:
        return self._examples[i][0]


def trainer_of(name: str, dataset: DetectionDataset, *overrides: str) -> Any:
    settings = ["data.train={type: Shapes}", "data.valid=null", "data.workers=0"]
    settings += [
        f"device={0 if common.ON_GPU else 'cpu'}",
        "model.pretrained=null",
        "extensions=null",
        f"optimizer.lr={common.LR}",
    ]
    config = load_config(name, [*settings, *overrides])
    context = Context.for_config(config)
    splits = Splits({"train": dataset}, {}, dataset.label_names)
    config, sampling = settle_auto(config, dataset, {}, resumes=False)
    return build.assemble(Resolved(config, splits, sampling), context)


def keep_finite(chain: Any) -> None:
    """A random ResNet-50 with frozen statistics would overflow."""
    for path, param in chain.namedparams():
        param.array *= 0.1 if path.endswith("conv3/bn/gamma") else 1
        param.array *= 0.02 if path.endswith("base/conv1/conv/W") else 1


def step(name: str, dataset: InMemory, repeats: int, *overrides: str) -> Result | None:
    """Resizing and target encoding are inside the step, as they are in torchvision's."""
    trainer = trainer_of(
        name, dataset, f"data.batch_size={len(dataset)}", "data.augment=[]", *overrides
    )
    chain = trainer.updater.get_optimizer("main").target
    keep_finite(chain)

    def update() -> None:
        trainer.updater.update()
        if common.ON_GPU:
            chain.device.device.synchronize()

    with trainer.reporter.scope({}):
        result = common.median_seconds(update, repeats, 2 if repeats > 1 else 0)
    trainer.updater.finalize()
    if common.ON_GPU:
        result["gpu_mb"] = chain.xp.get_default_memory_pool().total_bytes() / 2**20
    result["parameters"] = sum(p.size for p in chain.params() if p.requires_grad)
    return result if trainer.updater.comm.rank == 0 else None


def ssd300_predict() -> Result:
    dataset = InMemory(1, 300, 300)
    model = trainer_of("voc/ssd300", dataset).updater.get_optimizer("main").target.model
    model.max_candidates, model.max_detections = 400, 200  # torchvision's limits.
    for layer in model.multibox.conf:
        layer.W.array *= 1e-3  # Every box passes the threshold, for each contender.
    img = to_chw(dataset.pixels(0))
    return common.median_seconds(lambda: model.predict([img]), 15)


def loader(bccd: str) -> Result:
    batches = trainer_of("voc/ssd300", VOC(bccd, "trainval")).updater.get_iterator("main")
    seconds = common.median_seconds(batches.next, 25)["seconds"]
    return {"seconds": seconds / batches.batch_size}


def coco_eval() -> Result:
    images = common.coco_problem()
    truths = [Record.of_plain_boxes(i, (640, 640), *image[:2]) for i, image in enumerate(images)]
    detections = [Prediction.of(*image[2:]).instances for image in images]
    scores: list[float] = []
    timed = common.median_seconds(
        lambda: scores.extend(coco_scores(truths, detections, 80).summary.values()), 3, 0
    )
    return timed | {"scores": scores[:12]}


def sgemm() -> Result:
    a = np.ones((3000, 3000), np.float32)
    return {"gflops": 2 * 3000**3 / 1e9 / common.median_seconds(lambda: a @ a, 5)["seconds"]}


def whole_run() -> Result:
    """`quickstart` as bundled, whose short steps show the trainer's own costs at their worst."""
    with tempfile.TemporaryDirectory() as out:
        trainer = build.build_trainer(load_config("quickstart", [f"out={out}", "device=cpu"]))
        memory, validating = [], []

        def evaluate(self: Any, trainer: Any, untimed: Any = DetectionVOCEvaluator.__call__) -> Any:
            started = time.perf_counter()
            scores = untimed(self, trainer)
            validating.append(time.perf_counter() - started)
            return scores

        DetectionVOCEvaluator.__call__ = evaluate  # type: ignore[method-assign,assignment]
        trainer.extend(lambda _: memory.append(common.megabytes("VmRSS")), "memory", (0.1, "epoch"))
        trainer.run()
    training = trainer.elapsed_time - sum(validating)
    tenths = [max(part) for part in np.array_split(memory, 10)]
    return {
        "outside_share": 1 - trainer.updater.seconds_busy / training,
        "mb_by_tenth": [round(mb) for mb in itertools.accumulate(tenths, max)],
    }


PLAIN = "train_chain={type: SSDTrainChain, random_interpolation: false}"

RESNET18 = "model={insize: 320, min_stride: 8, anchor_size: 24, aspect_ratios: [2]}"
# A GPU does not wait for the loader as long as workers keep ahead of it.
WORKERS = f"data.workers={min(os.cpu_count() or 1, 8) if common.ON_GPU else 0}"


def ssd300_step(batch_size: str = "4", repeats: str = "5") -> Result | None:
    return step("voc/ssd300", InMemory(int(batch_size), 300, 300), int(repeats), PLAIN, WORKERS)


def yolov3_step(batch_size: str = "4", repeats: str = "3") -> Result | None:
    settings = ("train_chain.sizes=[416]", "updater.accumulate=1", WORKERS)
    return step("voc/yolov3", InMemory(int(batch_size), 416, 416), int(repeats), *settings)


def finetune_step(batch_size: str = "4", repeats: str = "9", side: str = "256") -> Result | None:
    """Each image is one window."""
    settings = (f"model={{insize: {side}, window: {side}, min_stride: 8}}", "tiles=null", WORKERS)
    dataset = InMemory(int(batch_size), int(side), int(side))
    return step("finetune", dataset, int(repeats), *settings, *common.ONE_STAGE)


def fpn_step(batch_size: str, repeats: str, side: str) -> Result | None:
    dataset = InMemory(int(batch_size), int(side), int(side) * 4 // 3)
    settings = (f"model.min_size={side}", WORKERS)
    return step("coco/faster_rcnn_fpn_resnet50", dataset, int(repeats), *settings)


if __name__ == "__main__":
    keep_freed_memory()
    with use_kernels("fast", common.N_THREADS):
        common.serve(
            {
                "ssd300_step": ssd300_step,
                "yolov3_step": yolov3_step,
                "fpn_step": fpn_step,
                "finetune_step": finetune_step,
                "faster_rcnn_step": lambda: step(
                    "voc/faster_rcnn_vgg16_voc07", InMemory(1, 600, 800), 5
                ),
                "ssd_resnet18_step": lambda: step(
                    "ssd_resnet18", InMemory(8, 320, 320), 9, RESNET18
                ),
                "ssd300_predict": ssd300_predict,
                "loader": loader,
                "coco_eval": coco_eval,
                "sgemm": sgemm,
                "whole_run": whole_run,
            }
        )
