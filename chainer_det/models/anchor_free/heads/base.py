"""What the heads of shapes share.

Each cell predicts a few numbers, its code, which describe its object's shape relative to the
object's box. The cells that learn a box learn its code too, and a detection takes its cell's code.
"""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import Variable

from chainer_det.errors import UserError
from chainer_det.models.anchor_free.assignment import N_LEARNING, Assignment
from chainer_det.models.detector_model import SelectionSettings
from chainer_det.models.train_chain import Term
from chainer_det.onnx.graph import Graph, Value
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.instances import Field, Instances
from chainer_det.structures.samples import Sample
from chainer_det.tasks.shapes import ShapeTask


class Features(NamedTuple):
    """What a head is built on."""

    branch: chainer.Link  # Layers of its own, which are called with a map and its level.
    channels: int  # Of the pyramid and the branch.
    stride: int  # Of the pyramid's finest level.
    backbone_channels: int  # Of the backbone's finest map.
    backbone_stride: int


class ShapeTargets(NamedTuple):
    """Each array has a row for each object of the batch that has a shape."""

    cells: Array  # (N, M): the best cells that learn it, counted through the batch.
    weight: Array  # (N, M): 0 where it has fewer cells.
    wanted: Array  # (N, T): its row of `ShapeHead.wanted`.
    bbox: Array
    image: Array
    total_weight: float


class ShapeHead(chainer.Chain):
    n_learning: ClassVar[int] = N_LEARNING  # This many cells learn each shape, at most.

    def __init__(self, task: ShapeTask, features: Features, code_length: int) -> None:
        super().__init__()
        self.task, init = task, chainer.initializers.Normal(0.01)
        with self.init_scope():
            self.branch = features.branch
            self.codes = L.Convolution2D(features.channels, code_length, 1, initialW=init)

    @abc.abstractmethod
    def wanted(self, objects: Instances, size: Size) -> Array:
        """Returns a row of numbers for each object, from which `errors` learns its shape."""

    @abc.abstractmethod
    def errors(self, codes: Variable, targets: ShapeTargets, *shared: Variable) -> Variable:
        """Returns the (N, M) losses of the (N, M, length) codes of `targets.cells`."""

    @abc.abstractmethod
    def decode(self, bbox: Array, codes: Array, size: Size, zoom: Array, *shared: Array) -> Field:
        """Returns the shapes in an image of `size`, which the network saw resized by `zoom`."""

    @abc.abstractmethod
    def decode_in_onnx(
        self, g: Graph, bbox: Value, codes: Value, size: Value, zoom: Value, *shared: Value
    ) -> Value:
        """Returns the task's ONNX output, as `decode` does. `size` and `zoom` are two floats."""

    def forward(self, levels: Sequence[Variable], finest: Variable) -> list[Variable]:
        """Returns the codes of all cells, and then any maps that the objects share."""
        maps = (self.codes(self.branch(h, level)) for level, h in enumerate(levels))
        return [F.concat([h.transpose(0, 2, 3, 1).reshape(len(h), -1, h.shape[1]) for h in maps])]

    def loosened(self, settings: SelectionSettings) -> SelectionSettings:
        """Returns the settings that select boxes, before their shapes are known."""
        return settings

    def distinct(self, found: Instances, settings: SelectionSettings) -> Instances:
        """Finishes by the objects' shapes what `loosened` has left undone."""
        return found

    def distinct_in_onnx(
        self, g: Graph, found: list[Value], settings: SelectionSettings
    ) -> list[Value]:
        return found

    def encode(self, sample: Sample) -> Array:
        """Returns the rows of `wanted`, with NaN for the objects that have no shape."""
        objects, task = sample.instances, self.task
        if task.field not in objects.fields:
            raise UserError(
                f"task={task.name}: the {task.noun} are lost in data.augment, since a transform "
                "of your own passes on only boxes. Leave it out, or subclass Augmentation."
            )
        has_shape = task.has_shape(objects.fields[task.field])
        known = self.wanted(objects[has_shape], sample.size)
        rows = np.full((len(objects), known.shape[1]), np.nan, np.float32)
        rows[has_shape] = known
        return rows

    def targets(
        self,
        assignments: Sequence[Assignment],
        bboxes: Sequence[Array],
        encoded: Sequence[Array],
        n_cells: int,
    ) -> ShapeTargets:
        """Each sequence has an entry for each image, which has `n_cells`."""
        slots = np.arange(self.n_learning)
        # A first row without weight keeps the loss the same graph in a batch without shapes.
        nothing = np.zeros((1, len(slots)))
        blank = np.zeros((1, encoded[0].shape[1]))
        parts: list[tuple[Any, ...]] = [(nothing, nothing, blank, [[0, 0, 1, 1]], [0])]
        for image, (found, bbox, wanted) in enumerate(zip(assignments, bboxes, encoded)):
            counts = np.bincount(found.box, minlength=len(bbox))
            rows = np.flatnonzero((counts > 0) & ~np.isnan(wanted[:, 0]))
            first, count = (counts.cumsum() - counts)[rows, None], counts[rows, None]
            best = np.lexsort((-found.quality, found.box))[first + np.minimum(slots, count - 1)]
            cells, weight = found.cell[best] + image * n_cells, found.weight[best] * (slots < count)
            parts.append((cells, weight, wanted[rows], bbox[rows], np.full(len(rows), image)))
        kinds = (np.int32, np.float32, np.float32, np.float32, np.int32)
        arrays = [np.concatenate(own).astype(kind) for own, kind in zip(zip(*parts), kinds)]
        return ShapeTargets._make([*self.device.send(arrays), float(arrays[1].sum())])

    def loss(self, targets: ShapeTargets, codes: Variable, *shared: Variable) -> Term:
        chosen = F.embed_id(targets.cells, codes.reshape(-1, codes.shape[2]))
        errors = self.errors(chosen, targets, *shared)
        return Term(F.sum(errors * targets.weight), targets.total_weight)


def cross_entropy(logits: Variable, wanted: Array) -> Variable:
    return F.softplus(logits) - logits * wanted


def centres_and_extents(bbox: Array) -> tuple[Array, Array]:
    return (bbox[:, :2] + bbox[:, 2:]) / 2, bbox[:, 2:] - bbox[:, :2]
