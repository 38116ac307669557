"""Makes YOLO's examples, and computes losses whose gradients are Darknet's."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends.cuda import to_cpu

from chainer_det.config.kinds import Count, Natural, Share
from chainer_det.data.augment.scene import Scene
from chainer_det.kernels.cpu.boxes import best_overlaps
from chainer_det.models.inputs import fit_inside
from chainer_det.models.train_chain import Normalisers, Term, Terms, TrainChain
from chainer_det.models.yolo.network import YOLO, YOLOv2, YOLOv3, frame_with_side, letterbox
from chainer_det.models.yolo.slots import FIRST_CLASS, OBJECTNESS, Slots
from chainer_det.runtime.streams import stream
from chainer_det.runtime.world import Communicator
from chainer_det.structures.boxes import Array, Size, box_areas, paired_ious

Example = tuple[Array, Array, Array, int]  # The image, its boxes, their labels, the iteration.

RESIZE_INTERVAL = 10  # In iterations.
_TERMS = ("loss/box", "loss/object", "loss/background", "loss/class")
_MIN_BOX_SHARE = 0.001  # A box with a side below this share of the input's is dropped.
_V2_OBJECT_WEIGHT, _V2_PRIOR_WEIGHT = 5, 0.01


class LetterboxEncoder:
    """The frame depends only on the seed and the iteration, so a whole batch shares it."""

    def __init__(
        self, model: YOLO, sizes: Sequence[int], largest_from: int | None, seed: int
    ) -> None:
        if largest_from is not None and not sizes:
            raise ValueError("largest_from needs sizes")
        self._model, self._sizes, self._largest_from, self._seed = model, sizes, largest_from, seed

    def input_size(self, size: Size) -> Size:
        return fit_inside(size, self._model.frame)

    def frame_at(self, iteration: int) -> Size:
        if not self._sizes or not chainer.config.train:
            return self._model.frame
        side = stream(self._seed, "input size", iteration // RESIZE_INTERVAL).choice(self._sizes)
        if self._largest_from is not None and iteration >= self._largest_from:
            side = max(self._sizes)
        return frame_with_side(self._model.frame, int(side))

    def __call__(self, scene: Scene, rng: np.random.Generator) -> Example:
        frame = self.frame_at(scene.iteration)
        sample = scene.render(fit_inside(scene.size, frame))
        shares = (sample.instances.bbox[:, 2:] - sample.instances.bbox[:, :2]) / frame
        objects = sample.instances[(shares >= _MIN_BOX_SHARE).all(axis=1)]
        image, shift = letterbox(sample.image, frame)
        return image, objects.bbox + shift, objects.label, scene.iteration


class Targets(NamedTuple):
    """Numbers the slots through the batch. The first five fields describe the assigned slots."""

    slot: Array  # (M,)
    box: Array  # (M, 4), as `Slots.encode` gives it.
    weight: Array  # (M, 1): the box loss's weight, from 2 for a speck to 1 for the whole image.
    iou: Array  # (M,): the IoU of the predicted box with the true one.
    classes: Array  # (M, C): 1 for a right class.
    background: Array  # For every slot: 1 if it should say that there is no object.
    iteration: int


class YOLOTrainChain(TrainChain[Example]):
    """The loss is summed over the slots, and averaged over the images."""

    def __init__(
        self,
        model: YOLO,
        encoder: LetterboxEncoder,
        ignore_thresh: float,
        match_thresh: float | None,
        comm: Communicator | None,
    ) -> None:
        super().__init__(model, encoder, comm)
        self.ignore_thresh, self.match_thresh = ignore_thresh, match_thresh

    @abc.abstractmethod
    def _losses(self, y: Variable, targets: Targets) -> list[Variable]:
        """Returns `_TERMS`, not yet summed. `y` has a row for each slot of the batch."""

    def anchors(self, input_size: Size) -> Array:
        """Returns anchors at nearly every place, since a box is matched by its shape alone."""
        placed = []
        for anchor in (np.array(anchor) for level in self.model.levels for anchor in level.anchors):
            axes = map(np.arange, (0, 0), input_size, np.maximum(anchor / 12, 2))
            centres = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
            placed.append(np.hstack([centres - anchor / 2, centres + anchor / 2]))
        return np.vstack(placed)

    def converter(self, batch: Sequence[Example], device: object = None) -> tuple[object, ...]:
        images, bboxes, labels, iterations = zip(*batch)
        return self.model.batch_of(images), bboxes, labels, iterations[0]

    def known_normalisers(self, imgs: Array, *truth: object) -> Normalisers:
        return dict.fromkeys(_TERMS, len(imgs))

    def outputs(self, imgs: Array) -> Variable:
        return self.model.outputs(imgs)

    def targets(
        self,
        y: Variable,
        imgs: Array,
        bboxes: Sequence[Array],
        labels: Sequence[Array],
        iteration: int = 0,
    ) -> Targets:
        slots = self.model.slots(imgs.shape[2:])
        predicted = slots.decode(to_cpu(y.array[:, :, :OBJECTNESS]))
        each = [
            self._targets(slots, *image, first_slot=i * y.shape[1])
            for i, image in enumerate(zip(predicted, bboxes, labels))
        ]
        columns = [self.device.send(np.concatenate(column)) for column in zip(*each)]
        return Targets._make([*columns, iteration])

    def loss(self, y: Variable, targets: Targets) -> Terms:
        errors = self._losses(y.reshape(-1, y.shape[2]), targets)
        return {name: Term(F.sum(error), len(y)) for name, error in zip(_TERMS, errors)}

    def _targets(
        self, slots: Slots, predicted: Array, bbox: Array, label: Array, first_slot: int
    ) -> tuple[Array, ...]:
        slot, box, claims = slots.match(bbox, self.match_thresh)
        background = np.ones(len(predicted), np.float32)
        if len(bbox):
            background[best_overlaps(predicted, bbox)[1] > self.ignore_thresh] = 0
        background[slot] = 0
        classes = np.zeros((len(slot), self.model.n_fg_class), np.float32)
        row, owner = (np.arange(len(slot)), box) if self.model.exclusive_classes else claims
        classes[row, label[owner]] = 1
        wanted = bbox[box]
        weight = 2 - box_areas(wanted)[:, None] / (slots.frame[0] * slots.frame[1])
        iou = paired_ious(predicted[slot], wanted)
        return first_slot + slot, slots.encode(slot, wanted), weight, iou, classes, background


class YOLOv2TrainChain(YOLOTrainChain):
    """Darknet's region loss.

    A slot without a box is background, unless its predicted box overlaps a true one by more than
    `ignore_thresh`. For the first `prior_iterations`, such slots are also pulled to their anchors.
    Every 10 iterations, the input's longer side is drawn from `sizes`; from the iteration
    `largest_from` on, it is the largest of them.
    """

    def __init__(
        self,
        model: YOLOv2,
        ignore_thresh: Share = 0.6,
        prior_iterations: Natural = 200,
        sizes: Sequence[Count] = (),
        largest_from: Natural | None = None,
        seed: int = 0,
        comm: Communicator | None = None,
    ) -> None:
        encoder = LetterboxEncoder(model, sizes, largest_from, seed)
        super().__init__(model, encoder, ignore_thresh, None, comm)
        self.prior_iterations = prior_iterations

    def _losses(self, y: Variable, targets: Targets) -> list[Variable]:
        centre, size, objectness, classes = _columns(y[targets.slot])
        errors = F.concat([F.sigmoid(centre), size]) - targets.box
        box = F.sum(F.square(errors) * targets.weight) / 2
        if chainer.config.train and targets.iteration < self.prior_iterations:
            unassigned = self.xp.ones((len(y), 1), np.float32)
            unassigned[targets.slot] = 0
            errors = F.concat([F.sigmoid(y[:, :2]) - 0.5, y[:, 2:OBJECTNESS]])
            box += F.sum(F.square(errors) * unassigned) * (_V2_PRIOR_WEIGHT / 2)
        return [
            box,
            F.square(F.sigmoid(objectness[:, 0]) - targets.iou) * (_V2_OBJECT_WEIGHT / 2),
            F.square(F.sigmoid(y[:, OBJECTNESS])) * (targets.background / 2),
            # cuDNN's softmax refuses an empty batch.
            -F.log_softmax(classes) * targets.classes if len(classes) else classes,
        ]


class YOLOv3TrainChain(YOLOTrainChain):
    """Darknet's YOLO loss, with YOLOv2TrainChain's arguments. For COCO, `ignore_thresh` was 0.7.

    With `match_thresh`, a box is learnt not only by its best anchor, but by each whose shape has
    more than that IoU with it.
    """

    def __init__(
        self,
        model: YOLOv3,
        ignore_thresh: Share = 0.5,
        match_thresh: Share | None = None,
        sizes: Sequence[Count] = (),
        largest_from: Natural | None = None,
        seed: int = 0,
        comm: Communicator | None = None,
    ) -> None:
        encoder = LetterboxEncoder(model, sizes, largest_from, seed)
        super().__init__(model, encoder, ignore_thresh, match_thresh, comm)

    def _losses(self, y: Variable, targets: Targets) -> list[Variable]:
        centre, size, objectness, classes = _columns(y[targets.slot])
        centre_loss = _cross_entropy(centre, targets.box[:, :2])
        return [
            (centre_loss + F.square(size - targets.box[:, 2:]) / 2) * targets.weight,
            F.softplus(-objectness),
            F.softplus(y[:, OBJECTNESS]) * targets.background,
            _cross_entropy(classes, targets.classes),
        ]


def _columns(rows: Variable) -> tuple[Variable, ...]:
    """Splits the rows into centre, size, objectness and classes."""
    return F.split_axis(rows, [2, OBJECTNESS, FIRST_CLASS], axis=1)


def _cross_entropy(logits: Variable, target: Array) -> Variable:
    """Returns the sigmoid cross-entropy. Chainer's own takes only targets of 0 and 1."""
    return F.softplus(logits) - logits * target
