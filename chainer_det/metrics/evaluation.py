"""Evaluations take a dataset's results batch by batch, on each rank, and are merged at the end."""

import abc
from collections.abc import Collection, Sequence
from typing import Generic, NamedTuple, Self, TypeVar

from chainer_det.structures.boxes import Array
from chainer_det.structures.instances import Instances
from chainer_det.structures.samples import Prediction, Record

Result = TypeVar("Result")


class ImageResult(NamedTuple):
    position: int  # In the dataset.
    truth: Record
    found: Prediction


class Evaluation(abc.ABC, Generic[Result]):
    """Its result depends neither on the order of the images nor on how ranks share them.

    It is pickled to be merged, so it holds little more than what it has counted.
    """

    @abc.abstractmethod
    def reset(self) -> None: ...

    @abc.abstractmethod
    def add(self, batch: Sequence[ImageResult]) -> None: ...

    @abc.abstractmethod
    def merge(self, other: Self) -> None:
        """Take in what another rank has added."""

    @abc.abstractmethod
    def result(self) -> Result: ...


class BoxEvaluation(Evaluation[tuple[list[Record], list[Instances]]]):
    """Keeps every image's boxes, in the dataset's order: AP ranks detections across images."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._images: list[ImageResult] = []

    def add(self, batch: Sequence[ImageResult]) -> None:
        self._images += [image._replace(found=Prediction(image.found.instances)) for image in batch]

    def merge(self, other: Self) -> None:
        self._images += other._images

    def result(self) -> tuple[list[Record], list[Instances]]:
        images = sorted(self._images, key=lambda image: image.position)
        return [image.truth for image in images], [image.found.instances for image in images]


class KeptMasks(Evaluation[dict[int, Array]]):
    """Keeps the predicted masks of a few images, by their position in the dataset."""

    def __init__(self, positions: Collection[int]) -> None:
        self._positions = positions
        self.reset()

    def reset(self) -> None:
        self._masks: dict[int, Array] = {}

    def add(self, batch: Sequence[ImageResult]) -> None:
        for position, _, found in batch:
            if position in self._positions and found.class_mask is not None:
                self._masks[position] = found.class_mask

    def merge(self, other: Self) -> None:
        self._masks |= other._masks

    def result(self) -> dict[int, Array]:
        return self._masks
