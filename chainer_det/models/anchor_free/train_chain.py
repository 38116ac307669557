"""The anchor-free detector's examples and loss."""

from collections.abc import Sequence

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends.cuda import to_cpu

from chainer_det.boxes import Array, Size
from chainer_det.config.kinds import NonNegative
from chainer_det.data.augment.geometry import crop_near_object
from chainer_det.data.augment.scene import Scene
from chainer_det.models.anchor_free.assignment import assign
from chainer_det.models.anchor_free.network import AnchorFree, cells
from chainer_det.models.decoding import sigmoid
from chainer_det.models.inputs import stack_images
from chainer_det.models.train_chain import TrainChain
from chainer_det.runtime.world import Communicator

Targets = tuple[Array, Array, Array]  # The image, its boxes and their labels.


class WindowEncoder:
    """A scene to a square window of it, at the scale at which the model would see it."""

    def __init__(self, model: AnchorFree) -> None:
        self._model, self._side = model, model.window[0]

    def input_size(self, size: Size) -> Size:
        return self._model.input_size(size)

    def __call__(self, scene: Scene, rng: np.random.Generator) -> Targets:
        zoom = np.divide(self.input_size(scene.size), scene.size)
        height, width = np.minimum(np.rint(self._side / zoom).clip(1), scene.size).astype(int)
        crop_near_object(scene, (int(height), int(width)), rng)
        height, width = np.rint(scene.size * zoom).clip(1, self._side).astype(int).tolist()
        sample = scene.render((height, width))
        return sample.image, sample.bbox, sample.label


class AnchorFreeTrainChain(TrainChain[Targets]):
    """Scores learn the IoU of their box (quality focal loss), and boxes their generalised IoU.

    `choice_weight` is that of a softmax loss among the classes at each object, which teaches them
    apart sooner than the scores alone do.
    """

    def __init__(
        self,
        model: AnchorFree,
        box_weight: NonNegative = 2,
        comm: Communicator | None = None,
        choice_weight: NonNegative = 0.3,
    ) -> None:
        super().__init__(model, WindowEncoder(model), comm)
        self.box_weight, self.choice_weight = box_weight, choice_weight

    def converter(self, batch: Sequence[Targets], device: object = None) -> tuple[object, ...]:
        images, bboxes, labels = zip(*batch)
        return stack_images(images, self.model.mean, self.device, self.model.window), bboxes, labels

    def forward(self, imgs: Array, bboxes: Sequence[Array], labels: Sequence[Array]) -> Variable:
        predicted, logits = self.model(imgs)
        on_host = to_cpu(self.xp.concatenate([predicted.array, logits.array], axis=2))
        centres, strides = cells(imgs.shape[2:], self.model.strides)
        quality, parts = np.zeros(logits.shape, np.float32), []
        for image, (rows, bbox, label) in enumerate(zip(on_host, bboxes, labels)):
            found = assign(centres, strides, rows[:, :4], sigmoid(rows[:, 4:]), bbox, label)
            quality[image, found.cell, label[found.box]] = found.quality
            cell = found.cell + image * len(centres)
            parts.append((cell, bbox[found.box], label[found.box].astype(np.int32), found.weight))
        columns = [np.concatenate(column) for column in zip(*parts)]
        # Means over ranks, because gradients are averaged over them too.
        totals = self.comm.allreduce_obj(np.array([quality.sum(), columns[3].sum()], float))
        total_quality, total_weight = (totals.clip(1) / self.comm.size).tolist()
        cell, wanted, label, weight = map(self.device.send, columns)

        class_loss = F.sum(quality_focal_loss(logits, self.device.send(quality))) / total_quality
        errors = 1 - generalised_iou(predicted.reshape(-1, 4)[cell], wanted)
        box_loss = F.sum(errors * weight) / total_weight
        if self.choice_weight and len(cell):
            chosen = logits.reshape(-1, logits.shape[2])[cell]
            errors = F.softmax_cross_entropy(chosen, label, reduce="no")
            class_loss += F.sum(errors * weight) * (self.choice_weight / total_weight)
        loss = class_loss + self.box_weight * box_loss
        chainer.report({"loss": loss, "loss/class": class_loss, "loss/box": box_loss}, self)
        return loss


def quality_focal_loss(logits: Variable, target: Array) -> Variable:
    """Cross-entropy to a target from 0 to 1, weighted by the squared error (Li et al., 2020)."""
    return (F.softplus(logits) - logits * target) * F.square(F.sigmoid(logits) - target)


def generalised_iou(predicted: Variable, wanted: Array) -> Variable:
    def area(extent: Variable) -> Variable:
        return extent[:, 0] * extent[:, 1]

    start, end = F.split_axis(predicted, 2, axis=1)
    size, wanted_size = end - start, wanted[:, 2:] - wanted[:, :2]
    inner = F.minimum(end, wanted[:, 2:]) - F.maximum(start, wanted[:, :2])
    common, hull = area(F.relu(inner)), area(size + wanted_size - inner)
    union = area(size) + area(wanted_size) - common
    return common / union - 1 + union / hull
