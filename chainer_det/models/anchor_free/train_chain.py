"""The anchor-free detector's examples and loss."""

from collections.abc import Sequence
from typing import NamedTuple

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends.cuda import to_cpu

from chainer_det.config.kinds import NonNegative
from chainer_det.data.augment.geometry import crop_near_object
from chainer_det.data.augment.scene import Scene
from chainer_det.kernels.replay import replayed
from chainer_det.models.anchor_free.assignment import assign
from chainer_det.models.anchor_free.heads.base import ShapeTargets
from chainer_det.models.anchor_free.network import (
    DISTANCE_UNITS,
    DISTANCES,
    AnchorFree,
    Outputs,
    cells,
)
from chainer_det.models.anchor_free.refiner import Corrections, corrections
from chainer_det.models.decoding import sigmoid
from chainer_det.models.inputs import stack_images
from chainer_det.models.layers.overlap import box_overlaps
from chainer_det.models.train_chain import Term, Terms, TrainChain
from chainer_det.runtime.world import Communicator
from chainer_det.structures.boxes import Array, Size

Example = tuple[Array, ...]  # The image, its boxes, their labels and any shapes.


class Targets(NamedTuple):
    """Each array has a row for every cell of the batch, so its shape never changes."""

    quality: Array  # (M, C): the score to learn.
    bbox: Array  # (M, 4)
    label: Array  # (M,)
    weight: Array  # (M,): of the box and the label. It is 0 at a cell that learns no box.
    total_quality: float
    total_weight: float
    sides: Array | None  # (M, 4, bins)
    corrections: Corrections | None
    shapes: ShapeTargets | None


class WindowEncoder:
    """A scene to a square window of it, at the scale at which the model would see it."""

    def __init__(self, model: AnchorFree) -> None:
        self._model, self._side = model, model.window[0]

    def input_size(self, size: Size) -> Size:
        return self._model.input_size(size)

    def __call__(self, scene: Scene, rng: np.random.Generator) -> Example:
        zoom = np.divide(self.input_size(scene.size), scene.size)
        height, width = np.minimum(np.rint(self._side / zoom).clip(1), scene.size).astype(int)
        crop_near_object(scene, (int(height), int(width)), rng)
        height, width = np.rint(scene.size * zoom).clip(1, self._side).astype(int).tolist()
        sample = scene.render((height, width))
        shapes = [self._model.shapes.encode(sample)] if self._model.shapes else []
        return sample.image, sample.instances.bbox, sample.instances.label, *shapes


class AnchorFreeTrainChain(TrainChain[Example]):
    """Scores learn the IoU of their box (quality focal loss), and boxes their generalised IoU.

    `choice_weight` is that of a softmax loss among the classes at each object, which teaches them
    apart sooner than the scores alone do. `shape_weight` is that of any head for shapes.
    `side_weight` is that of the distributions of a box's sides, in a model with `refine`.
    """

    def __init__(
        self,
        model: AnchorFree,
        box_weight: NonNegative = 2,
        comm: Communicator | None = None,
        choice_weight: NonNegative = 0.3,
        shape_weight: NonNegative = 1,
        side_weight: NonNegative = 1,
    ) -> None:
        super().__init__(model, WindowEncoder(model), comm)
        self.box_weight, self.choice_weight = box_weight, choice_weight
        self.shape_weight, self.side_weight = shape_weight, side_weight

    def converter(self, batch: Sequence[Example], device: object = None) -> tuple[object, ...]:
        images, *truth = zip(*batch)
        return stack_images(images, self.model.mean, self.device, self.model.window), *truth

    def targets(
        self,
        outputs: Outputs,
        imgs: Array,
        bboxes: Sequence[Array],
        labels: Sequence[Array],
        shapes: Sequence[Array] = (),
    ) -> Targets:
        on_host = to_cpu(self.xp.concatenate([y.array for y in outputs[:2]], axis=2))
        centres, strides = cells(imgs.shape[2:], self.model.strides)
        n_cells, n_classes = len(imgs) * len(centres), outputs.logits.shape[2]
        quality, weight = np.zeros((n_cells, n_classes), np.float32), np.zeros(n_cells, np.float32)
        # Cells without a box get one with an area, which keeps their unused loss finite.
        wanted = np.full((n_cells, 4), (0, 0, 1, 1), np.float32)
        classes, assignments = np.zeros(n_cells, np.int32), []
        for image, (rows, bbox, label) in enumerate(zip(on_host, bboxes, labels)):
            found = assign(centres, strides, rows[:, :4], sigmoid(rows[:, 4:]), bbox, label)
            cell = found.cell + image * len(centres)
            wanted[cell], classes[cell] = bbox[found.box], label[found.box]
            quality[cell, classes[cell]], weight[cell] = found.quality, found.weight
            assignments.append(found)
        arrays = self.device.send((quality, wanted, classes, weight))
        totals, sides, of_refiner = (float(quality.sum()), float(weight.sum())), None, None
        if self.model.refiner:
            sides = self.device.send(_wanted_sides(wanted, weight, centres, strides))
            of_refiner = Corrections._make(
                self.device.send(list(corrections(assignments, on_host[..., :4], bboxes)))
            )
        head = self.model.shapes
        of_shapes = head and head.targets(assignments, bboxes, shapes, len(centres))
        return Targets._make([*arrays, *totals, sides, of_refiner, of_shapes])

    def loss(self, outputs: Outputs, targets: Targets) -> Terms:
        wanted = map(chainer.as_variable, targets[:4])
        sums = replayed(self._sums, *outputs[:2], *wanted)
        if own := targets.corrections:
            pooled = self.model.refiner.pool(outputs.reduced, own.start)
            wanted = map(chainer.as_variable, (targets.sides, *own))
            sums |= replayed(self._sums_of_refining, outputs.sides, pooled, *wanted)
        terms = {
            name: Term(total, targets.total_quality if name == "score" else targets.total_weight)
            for name, total in sums.items()
        }
        if targets.shapes:
            terms["shape"] = self.model.shapes.loss(targets.shapes, *outputs.of_shapes)
        return terms

    def _sums(
        self, predicted: Variable, logits: Variable, *wanted: Variable
    ) -> dict[str, Variable]:
        quality, bbox, label, weight = wanted
        predicted, logits = (y.reshape(-1, y.shape[2]) for y in (predicted, logits))
        errors = {"box": 1 - generalised_iou(predicted, bbox)}
        if self.choice_weight:
            errors["choice"] = F.softmax_cross_entropy(logits, label, reduce="no")
        sums = {name: F.sum(error * weight) for name, error in errors.items()}
        return sums | {"score": F.sum(quality_focal_loss(logits, quality))}

    def _sums_of_refining(
        self, sides: Variable, pooled: Variable, *wanted: Variable
    ) -> dict[str, Variable]:
        wanted_sides, start, bbox, weight, wanted_shifts = wanted
        refined, shifts = self.model.refiner(pooled, start)
        return {
            "refined": F.sum((1 - generalised_iou(refined, bbox)) * weight),
            "sides": -(F.sum(sides * wanted_sides) + F.sum(shifts * wanted_shifts)),
        }

    def combine(self, means: dict[str, Variable]) -> Variable:
        class_loss = means["score"]
        if self.choice_weight:
            class_loss += self.choice_weight * means["choice"]
        chainer.report({"loss/class": class_loss, "loss/box": means["box"]}, self)
        loss = class_loss + self.box_weight * means["box"]
        if "refined" in means:
            chainer.report({f"loss/{name}": means[name] for name in ("refined", "sides")}, self)
            loss += self.box_weight * means["refined"] + self.side_weight * means["sides"]
        if "shape" in means:
            chainer.report({"loss/shape": means["shape"]}, self)
            loss += self.shape_weight * means["shape"]
        return loss


def _wanted_sides(bbox: Array, weight: Array, centres: Array, strides: Array) -> Array:
    """`bbox` and `weight` have a row for each cell of the batch, and the others for an image's."""
    wanted, rows = np.zeros((len(bbox), 4, len(DISTANCES)), np.float32), np.flatnonzero(weight)
    cell = rows % len(centres)
    distances = (bbox[rows] - np.tile(centres[cell], 2)) / (strides[cell, None] * DISTANCE_UNITS)
    wanted[rows] = DISTANCES.wanted(np.log(distances.clip(1e-3)), weight[rows])
    return wanted


def quality_focal_loss(logits: Variable, target: Variable | Array) -> Variable:
    """Cross-entropy to a target from 0 to 1, weighted by the squared error (Li et al., 2020)."""
    return (F.softplus(logits) - logits * target) * F.square(F.sigmoid(logits) - target)


def generalised_iou(predicted: Variable, wanted: Variable | Array) -> Variable:
    return box_overlaps(predicted, wanted)[1]
