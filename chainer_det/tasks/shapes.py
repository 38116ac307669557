"""Defines the base of the tasks that give each box a mask, a rotation or keypoints."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from PIL.Image import Image

from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.drawing.boxes import draw_boxes
from chainer_det.errors import UserError
from chainer_det.metrics.coco import LIMIT
from chainer_det.metrics.precision import mean_of_known
from chainer_det.metrics.shapes import Matched, Overlaps, class_ap, match_shapes
from chainer_det.structures.boxes import Array, Size, box_areas, intersections
from chainer_det.structures.instances import Field, Instances
from chainer_det.structures.samples import Prediction, Record, Sample
from chainer_det.tasks.base import Results, Scores, Table, Task, numbers, score_table
from chainer_det.tasks.boxes import exported_boxes, same_detections

# For one detection and some true objects, gives the areas: in common, its own, and theirs.
Areas = Callable[[int, Array], tuple[ArrayLike, float, ArrayLike]]


class ShapeTask(Task):
    """Gives each box a shape, which labels and predictions hold in the one field of `fields`."""

    member = "instances"
    draws_boxes = True
    noun: ClassVar[str]  # What the shapes are called.
    prefix: ClassVar[str]  # The names of the scores start with this.
    limit: ClassVar[int] = LIMIT  # COCO counts this many detections of one class in one image.

    @property
    def field(self) -> str:
        return self.fields[0]

    @abc.abstractmethod
    def has_shape(self, shapes: Any) -> Array:
        """Returns whether each row of the field is labelled."""

    @abc.abstractmethod
    def overlaps(self, truth: Record, has_shape: Array, found: Instances) -> Overlaps:
        """Returns the function that compares the predicted shapes with the true, from 0 to 1."""

    @abc.abstractmethod
    def traces(self, shapes: Any) -> list[list[Array]]:
        """Returns each row's closed (N, 2) lines. One point is a dot, and an empty line nothing."""

    @abc.abstractmethod
    def is_repeated(self, ours: Instances, theirs: Array) -> bool:
        """Returns whether an export's row of the output is the shape of our one object."""

    @abc.abstractmethod
    def exported_field(self, output: Array, bbox: Array) -> Field:
        """Turns the task's output of an export into the field, for the objects in `bbox`."""

    def labelled(
        self, dataset: Dataset, label_names: Sequence[str] = ()
    ) -> DetectionDataset | None:
        has_field = isinstance(dataset, DetectionDataset) and self.field in dataset.fields
        return dataset if has_field else None  # type: ignore[return-value]

    def check(self, dataset: Dataset, where: str) -> None:
        view = self.labelled(dataset)
        if not view or not any(own.any() for own in self._flags(view)):
            raise self.missing(where)

    @classmethod
    def missing(cls, where: str) -> UserError:
        return UserError(
            f"{where}: task={cls.name} needs {cls.noun}, and no object here has any. "
            "Give data that has them, or set task=boxes."
        )

    def _flags(self, dataset: DetectionDataset) -> Iterator[Array]:
        for i in range(len(dataset)):
            yield self.has_shape(dataset.usable_instances(i).fields[self.field])

    def describe(self, dataset: DetectionDataset) -> Scores:
        flags = np.concatenate(list(self._flags(dataset)))
        return {self.name: {"labelled": int(flags.sum()), "unlabelled": int((~flags).sum())}}

    def explain(self, counts: Scores, split: str) -> list[str | Table]:
        labelled, unlabelled = counts[self.name]["labelled"], counts[self.name]["unlabelled"]
        others = f"; {unlabelled} have only their box" if unlabelled else ""
        return [f"{labelled} objects have {self.noun}{others}"]

    def measure(self, dataset: DetectionDataset, i: int, found: Prediction) -> Matched:
        truth, objects = dataset.record(i), found.instances
        has_shape = self.has_shape(truth.fields[self.field])
        return match_shapes(truth, has_shape, objects, self.overlaps(truth, has_shape, objects))

    def results(self, dataset: DetectionDataset, measured: Sequence[Matched]) -> Results:
        return ShapeResults(self, dataset.label_names, measured)

    def settings(self) -> Scores:
        """Returns what another tool needs to repeat the scores."""
        return {}

    def table(self, scores: Scores) -> Table:
        classes, prefix = scores[f"{self.prefix}_classes"], self.prefix
        whole = {key: scores[f"{prefix}_{key}"] for key in ("ap50", "ap")}
        whole["objects"] = sum(own["objects"] for own in classes.values())
        headings = {"objects": "objects", "ap50": f"{prefix} AP50", "ap": f"{prefix} AP"}
        return score_table("class", headings, classes, {f"all ({scores['images']} images)": whole})

    def draw(
        self, pixels: Array, shown: Sample | Prediction, label_names: Sequence[str], enlarge: bool
    ) -> Image:
        shapes = shown.instances.fields.get(self.field)
        traces = None if shapes is None else self.traces(shapes)
        return draw_boxes(pixels, shown.instances, label_names, enlarge, traces)

    def exported(
        self, found: Prediction, outputs: Mapping[str, Array], n_classes: int
    ) -> Prediction:
        (name,), objects = self.onnx_outputs, found.instances
        shapes = self.exported_field(outputs[name], objects.bbox)
        return replace(found, instances=objects.replace(**{self.field: shapes}))

    def agreement(self, ours: Sequence[Prediction], theirs: Sequence[Mapping[str, Array]]) -> float:
        (name,), repeated = self.onnx_outputs, []
        for found, outputs in zip(ours, theirs):
            best, is_same = same_detections(found.instances, exported_boxes(outputs))
            repeated += [
                any(self.is_repeated(best[[i]], shape) for shape in outputs[name][twins])
                for i, twins in enumerate(is_same)
            ]
        return float(np.mean(repeated)) if repeated else 0


class RegionTask(ShapeTask):
    """A task whose shapes cover a part of the image, and are compared by their IoU."""

    @abc.abstractmethod
    def areas(self, true: Any, found: Any, size: Size) -> Areas:
        """Returns the function that measures the two fields' shapes, in an image of `size`."""

    def overlaps(self, truth: Record, has_shape: Array, found: Instances) -> Overlaps:
        """Compares the shapes by IoU, and an object without a shape by its box."""
        of_shapes = self.areas(truth.fields[self.field], found.fields[self.field], truth.size)

        def ious(row: int, rows: Array) -> Array:
            box, true_bbox = found.bbox[row].astype(float), truth.bbox[rows].astype(float)
            common, true_areas = intersections(true_bbox, box), box_areas(true_bbox)
            area = np.full(len(rows), box_areas(box))
            if (meets := has_shape[rows] & (common > 0)).any():
                common[meets], area[meets], true_areas[meets] = of_shapes(row, rows[meets])
            # The overlap with a crowd is the share of the detection that lies in it.
            union = np.where(truth.crowd[rows], area, area + true_areas - common)
            return np.divide(common, union, out=np.zeros(len(rows)), where=union > 0)

        return ious


class ShapeResults(Results):
    def __init__(self, task: ShapeTask, names: Sequence[str], measured: Sequence[Matched]) -> None:
        self._task, self._names, self._measured = task, names, measured

    def scores(self) -> Scores:
        names, measured = self._names, self._measured
        ap, with_all = (class_ap(measured, len(names), most) for most in (self._task.limit, np.inf))
        labels = np.concatenate([image.true_label for image in measured])
        scores: Scores = numbers(
            ap=mean_of_known(ap),
            ap50=mean_of_known(ap[0]),
            ap75=mean_of_known(ap[5]),
            ap_all=mean_of_known(with_all),
            ap50_all=mean_of_known(with_all[0]),
        )
        scores["classes"] = {
            name: {"objects": int(count)} | numbers(ap50=own[0], ap=own.mean())
            for name, count, own in zip(names, np.bincount(labels, minlength=len(names)), ap.T)
        }
        scores |= self._task.settings()
        return {f"{self._task.prefix}_{key}": value for key, value in scores.items()}
