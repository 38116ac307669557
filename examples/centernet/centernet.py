"""A small CenterNet (Zhou et al., 2019), to show what a model of your own needs.

The model has `predict`, so the built-in evaluators, `eval` and `predict` work with it. The train
chain returns the loss, and the transform turns an example into what the train chain takes.
"""

import chainer
import chainer.functions as F
import chainer.links as L
import cv2
import numpy as np
from chainer.backends.cuda import to_cpu
from chainercv.links import Conv2DBNActiv

Array = np.ndarray

STRIDE = 8


def prepare(img: Array, size: int) -> Array:
    return cv2.resize(img.transpose(1, 2, 0), (size, size)).transpose(2, 0, 1) / 64 - 2


class CenterNet(chainer.Chain):
    """Predicts a heat map of centres for each class, and at each cell a box."""

    score_thresh = 0.02

    def __init__(self, n_fg_class: int, insize: int = 128, width: int = 16) -> None:
        super().__init__()
        self.n_fg_class, self.insize = n_fg_class, insize
        # The width factor, stride and dilation of each layer.
        layers = ((1, 2, 1), (2, 2, 1), (4, 2, 1), (4, 1, 1), (4, 1, 2), (4, 1, 2), (4, 1, 1))
        with self.init_scope():
            self.body = chainer.Sequential(
                *(Conv2DBNActiv(None, width * k, 3, s, d, d) for k, s, d in layers)
            )
            self.heat = L.Convolution2D(n_fg_class, 1, initial_bias=-4.0)
            self.box = L.Convolution2D(4, 1)

    def forward(self, x: Array) -> tuple[chainer.Variable, chainer.Variable]:
        h = self.body(x)
        return self.heat(h), self.box(h)

    def predict(self, imgs: list[Array]) -> tuple[list[Array], list[Array], list[Array]]:
        logits, boxes = self(self.xp.asarray(np.stack([prepare(i, self.insize) for i in imgs])))
        heat = F.sigmoid(logits)
        is_peak = heat.array == F.max_pooling_2d(heat, 3, 1, 1).array
        bboxes, labels, scores = [], [], []
        for img, peaks, box in zip(imgs, to_cpu(heat.array * is_peak), to_cpu(boxes.array)):
            label, y, x = np.nonzero(peaks >= self.score_thresh)
            centre = np.stack([y, x], axis=1) + box[:2, y, x].T
            half = np.exp(box[2:, y, x].T.clip(max=5)) / 2
            scale = np.tile(np.divide(img.shape[1:], self.insize / STRIDE), 2)
            bboxes.append((np.hstack([centre - half, centre + half]) * scale).astype(np.float32))
            labels.append(label.astype(np.int32))
            scores.append(peaks[label, y, x])
        return bboxes, labels, scores


class Targets:
    """From `(img, bbox, label)` to the input, the heat maps, the boxes and their weights."""

    def __init__(self, model: CenterNet) -> None:
        self.n_fg_class, self.insize = model.n_fg_class, model.insize

    def __call__(self, example: tuple[Array, Array, Array]) -> tuple[Array, ...]:
        img, bbox, label = example
        n_cells = self.insize // STRIDE
        cells = np.indices((n_cells, n_cells))
        heat = np.zeros((self.n_fg_class, n_cells, n_cells), np.float32)
        boxes = np.zeros((4, n_cells, n_cells), np.float32)
        weight = np.zeros((1, n_cells, n_cells), np.float32)
        for box, number in zip(bbox * np.tile(np.divide(n_cells, img.shape[1:]), 2), label):
            centre, size = (box[:2, None, None] + box[2:, None, None]) / 2, box[2:] - box[:2]
            distance = (cells - centre.astype(int)) / (size[:, None, None] / 6)
            bump = np.exp(-(distance**2).sum(axis=0) / 2)
            heat[number] = np.maximum(heat[number], bump)
            own = bump > np.maximum(weight[0], 0.1)
            boxes[:2, own], boxes[2:, own] = (centre - cells)[:, own], np.log(size)[:, None]
            weight[0, own] = bump[own]
        return prepare(img, self.insize), heat, boxes, weight


class Loss(chainer.Chain):
    def __init__(self, model: CenterNet) -> None:
        super().__init__()
        with self.init_scope():
            self.model = model

    def forward(self, x: Array, heat: Array, boxes: Array, weight: Array) -> chainer.Variable:
        logits, predicted = self.model(x)
        p, is_centre = F.sigmoid(logits), (heat == 1).astype(np.float32)
        hits = (1 - p) ** 2 * F.softplus(-logits) * is_centre
        false_alarms = p**2 * F.softplus(logits) * (1 - heat) ** 4
        # Means over images, so that the number of ranks does not matter.
        heat_loss = F.sum(hits + false_alarms) / len(x)
        box_loss = F.sum(abs(predicted - boxes) * weight) / len(x)
        loss = heat_loss + 0.3 * box_loss
        chainer.report({"loss": loss, "loss/heat": heat_loss, "loss/box": box_loss}, self)
        return loss
