"""Chainer, ChainerCV and pycocotools as they come."""

import contextlib
import itertools
import sys
from typing import Any

import chainer
import cv2
import numpy as np
from chainercv import transforms, utils
from chainercv.links.model import faster_rcnn, ssd

from speed_cases import common
from speed_cases.common import Result

MEAN = np.array([123, 117, 104], np.float32)[:, None, None]


def images(n: int, height: int, width: int) -> list[tuple[np.ndarray, ...]]:
    made = common.examples(n, height, width)
    return [(pixels.transpose(2, 0, 1).astype("f"), bbox, label) for pixels, bbox, label in made]


def timed_step(link: Any, loss: Any, repeats: int) -> Result:
    optimizer = chainer.optimizers.MomentumSGD(common.LR).setup(link)
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(5e-4))
    result = common.median_seconds(lambda: optimizer.update(loss), repeats, 1)
    return result | {"parameters": link.count_params()}


def ssd300_step() -> Result:
    model, batch = ssd.SSD300(common.N_CLASSES), images(4, 300, 300)

    def loss() -> Any:
        encoded = [(img - MEAN, *model.coder.encode(bbox, label)) for img, bbox, label in batch]
        x, locs, labels = chainer.dataset.concat_examples(encoded)
        return sum(ssd.multibox_loss(*model(x), locs, labels, 3))

    return timed_step(model, loss, 2)


def faster_rcnn_step() -> Result:
    init = chainer.initializers.LeCunUniform()
    chain = faster_rcnn.FasterRCNNTrainChain(faster_rcnn.FasterRCNNVGG16(20, vgg_initialW=init))
    x, bbox, label = chainer.dataset.concat_examples(images(1, 600, 800))
    return timed_step(chain, lambda: chain(x - MEAN, bbox, label, np.ones(1)), 1)


def ssd300_predict() -> Result:
    model, ((img, _, _),) = ssd.SSD300(common.N_CLASSES), images(1, 300, 300)
    model.predict([img])
    model.use_preset("evaluate")
    for layer in model.multibox.conf:
        layer.W.array *= 1e-3
    # It has no limit on candidates, so raise the threshold until about 400 a class pass.
    scores = chainer.functions.softmax(model(img[None] - MEAN)[1][0]).array[:, 1:]
    model.score_thresh = np.quantile(scores, 1 - 400 / len(scores))
    return common.median_seconds(lambda: model.predict([img]), 3, 1)


def loader(bccd: str) -> Result:
    from chainer_det.data import VOC  # For the annotations only: ChainerCV knows VOC's classes.

    dataset, coder = VOC(bccd, "trainval"), ssd.SSD300(3).coder
    records = itertools.cycle([dataset.record(i) for i in range(len(dataset))])

    def prepare() -> None:
        for record in itertools.islice(records, 32):
            img, bbox = ssd.random_distort(utils.read_image(record.file)), record.bbox
            if np.random.randint(2):
                img, placed = transforms.random_expand(img, fill=MEAN, return_param=True)
                bbox = transforms.translate_bbox(bbox, placed["y_offset"], placed["x_offset"])
            img, window = ssd.random_crop_with_bbox_constraints(img, bbox, return_param=True)
            bbox, kept = transforms.crop_bbox(
                bbox, window["y_slice"], window["x_slice"], False, True
            )
            bbox = transforms.resize_bbox(bbox, img.shape[1:], (300, 300))
            img = ssd.resize_with_random_interpolation(img, (300, 300))
            img, flipped = transforms.random_flip(img, x_random=True, return_param=True)
            img -= MEAN
            bbox = transforms.flip_bbox(bbox, (300, 300), x_flip=flipped["x_flip"])
            coder.encode(bbox, record.label[kept["index"]])

    return {"seconds": common.median_seconds(prepare, 7, 1)["seconds"] / 32}


def coco_eval() -> Result:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def rows(image: int, bbox: np.ndarray, label: np.ndarray) -> list[dict[str, Any]]:
        return [
            {"image_id": image, "category_id": c, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for (y0, x0, y1, x1), c in zip(bbox.tolist(), label.tolist())
        ]

    problem, boxes, found, scores = common.coco_problem(), [], [], []
    for image, (bbox, label, found_bbox, found_label, score) in enumerate(problem):
        boxes += rows(image, bbox, label)
        found += [
            r | {"score": s} for r, s in zip(rows(image, found_bbox, found_label), score.tolist())
        ]
    for id, box in enumerate(boxes, 1):
        box |= {"id": id, "iscrowd": 0, "area": box["bbox"][2] * box["bbox"][3]}

    def evaluate() -> None:
        truth = COCO()
        truth.dataset = {
            "images": [{"id": i} for i in range(len(problem))],
            "categories": [{"id": i} for i in range(80)],
            "annotations": boxes,
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        scores.extend(evaluation.stats.tolist())

    with contextlib.redirect_stdout(sys.stderr):
        return common.median_seconds(evaluate, 1, 0) | {"scores": scores}


if __name__ == "__main__":
    cv2.setNumThreads(0)
    cases = (ssd300_step, faster_rcnn_step, ssd300_predict, loader, coco_eval)
    common.serve({case.__name__: case for case in cases})
