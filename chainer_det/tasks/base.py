"""Defines the contract of a task, and the functions that apply all tasks of a model."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from PIL import Image

from chainer_det.data.dataset import Dataset, DetectionDataset
from chainer_det.data.fields import FieldName
from chainer_det.structures.boxes import Array
from chainer_det.structures.samples import Prediction, Sample

Scores = dict[str, Any]  # A JSON object. docs/scoring.md lists its keys.
Table = list[list[object]]


class Output(NamedTuple):
    """An output of an ONNX export. A name in its shape stands for a length that varies."""

    dtype: type
    shape: tuple[int | str, ...]


class Results(abc.ABC):
    """A task's results on a whole dataset."""

    @abc.abstractmethod
    def scores(self) -> Scores:
        """Returns the task's part of `eval --json`."""

    def logged(self) -> dict[str, float]:
        """Returns what validation reports: by default, the scores that are single numbers."""
        flat = {key: math.nan if value is None else value for key, value in self.scores().items()}
        return {key: value for key, value in flat.items() if isinstance(value, float)}

    def confusion(self) -> Array | None:
        """Counts true classes (rows) against predicted ones, if the task has such a matrix.

        One more row and column may count false alarms and misses.
        """
        return None


class Task(abc.ABC):
    """One kind of answer: how its labels are checked, and how it is scored, drawn and written."""

    name: ClassVar[str]
    # The member of a `Sample` and of a `Prediction` that holds the labels and the answer.
    member: ClassVar[Literal["instances", "class_mask", "image_labels"]]
    # The fields of `Instances` that it learns from. The readers keep them only for such a task.
    fields: ClassVar[Sequence[FieldName]] = ()
    # The headline scores, each with its title. The first is the main score.
    titles: ClassVar[Mapping[str, str]]
    onnx_outputs: ClassVar[Mapping[str, Output]]
    draws_boxes: ClassVar[bool] = False  # Whether its picture takes the place of that of the boxes.

    @property
    def main_score(self) -> str:
        return next(iter(self.titles))

    @abc.abstractmethod
    def labelled(
        self, dataset: Dataset, label_names: Sequence[str] = ()
    ) -> DetectionDataset | None:
        """Returns `dataset` in the form that the methods below take, or None without labels."""

    def check(self, dataset: Dataset, where: str) -> None:  # noqa: B027
        """Raises `UserError` if the labels of the dataset at the key `where` do not suit."""

    def sample(self, dataset: DetectionDataset, i: int) -> Sample:
        """Returns image `i` with this task's labels."""
        return dataset.sample(i)

    @abc.abstractmethod
    def describe(self, dataset: DetectionDataset) -> Scores:
        """Counts the labels, for `check --json`."""

    @abc.abstractmethod
    def explain(self, counts: Scores, split: str) -> list[str | Table]:
        """Returns the lines and tables that `check` prints for the result of `describe`.

        The first line continues "train: 20 images". `counts` also has their number, as `images`.
        """

    @abc.abstractmethod
    def measure(self, dataset: DetectionDataset, i: int, found: Prediction) -> Any:
        """Returns what scoring needs of image `i`. It is kept and sent, so it should be small."""

    @abc.abstractmethod
    def results(self, dataset: DetectionDataset, measured: Sequence[Any]) -> Results | None:
        """Joins what `measure` gave for each image. Returns None if there is nothing to score."""

    @abc.abstractmethod
    def table(self, scores: Scores) -> Table:
        """Returns the scores by class, under a row of headings."""

    @abc.abstractmethod
    def draw(
        self, pixels: Array, shown: Sample | Prediction, label_names: Sequence[str], enlarge: bool
    ) -> Image.Image:
        """Draws the labels or the answer on HWC uint8 `pixels`. Only `enlarge` allows a resize."""

    @abc.abstractmethod
    def arrays(self, found: Prediction) -> dict[str, Any]:
        """Returns the attributes that this task gives to a result of `Detector.detect`."""

    def columns(self, found: Prediction) -> dict[str, list[Any]]:
        """Returns this task's columns of `detections.json`. A column `label` names the class."""
        return {}

    @abc.abstractmethod
    def exported(
        self, found: Prediction, outputs: Mapping[str, Array], n_classes: int
    ) -> Prediction:
        """Returns `found` with this task's answer, which it takes from an export's outputs."""

    def as_json(self) -> dict[str, Any]:
        """Returns the settings that an export stores, from which `from_json` builds the task."""
        return vars(self)

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**settings)

    @abc.abstractmethod
    def agreement(self, ours: Sequence[Prediction], theirs: Sequence[Mapping[str, Array]]) -> float:
        """Returns the share of our answers that an export's outputs repeat, over a few images."""


def draw(
    tasks: Sequence[Task],
    pixels: Array,
    shown: Sample | Prediction,
    label_names: Sequence[str],
    enlarge: bool = False,
) -> Image.Image:
    """Draws every task that `shown` has an answer for. The first lies on top."""
    picture, tasks = None, tasks[1:] if any(task.draws_boxes for task in tasks) else tasks
    for task in reversed(tasks):
        if getattr(shown, task.member) is not None:
            below = pixels if picture is None else np.asarray(picture)
            picture = task.draw(below, shown, label_names, enlarge and task is tasks[0])
    return Image.fromarray(pixels) if picture is None else picture


def rows(tasks: Sequence[Task], found: Prediction) -> list[dict[str, Any]]:
    """Joins the columns of all tasks into a row for each object, or each class of the image."""
    columns = {name: column for task in tasks for name, column in task.columns(found).items()}
    return [dict(zip(columns, row)) for row in zip(*columns.values(), strict=True)]


def score_table(corner: str, headings: Mapping[str, str], *groups: Mapping[str, Scores]) -> Table:
    """Returns a row for each entry of `groups`, with a column for each key of `headings`."""
    body = [[name, *map(own.get, headings)] for group in groups for name, own in group.items()]
    return [[corner, *headings.values()], *body]


def share_table(counts: Sequence[tuple[str, int]], total: int | None = None) -> Table:
    """Returns each name and count, with its share of `total` or else of all counts."""
    total = max(total or sum(count for _, count in counts), 1)
    return [[name, count, f"{count / total:.1%}"] for name, count in counts]


def numbers(**values: float) -> dict[str, float | None]:
    """Replaces NaN, which JSON lacks, with None."""
    return {key: None if math.isnan(value) else float(value) for key, value in values.items()}
