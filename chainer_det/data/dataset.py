"""Defines the base class of every dataset that can be checked, counted and scored."""

import abc
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import chainer
import numpy as np

from chainer_det.data import fingerprints
from chainer_det.data.images import to_chw
from chainer_det.data.validation.problems import Problem
from chainer_det.structures.boxes import Array
from chainer_det.structures.instances import Column, Instances
from chainer_det.structures.samples import SCORING_FIELDS, VOID, Record, Sample


class Dataset(Protocol):
    """Any dataset that Chainer accepts. Its examples may be anything."""

    def __len__(self) -> int: ...

    def __getitem__(self, i: int, /) -> Any: ...


def usable_in(record: Record) -> Instances:
    """Returns the objects that are neither difficult nor crowds."""
    return record.instances.without(*SCORING_FIELDS)[record.is_scored]


class DetectionDataset(chainer.dataset.DatasetMixin, abc.ABC):
    """Yields `(img, bbox, label)`, without the boxes that training should not see.

    If it `has_masks`, the mask follows as a fourth array.
    """

    label_names: tuple[str, ...]
    category_ids: Mapping[str, int | str] = {}  # By class name, where the format has its own.
    has_masks = False  # Even then, single images may have none.
    fields: Mapping[str, Column] = {}  # The fields of its objects, each without any rows.
    available_fields: frozenset[str] = frozenset()  # Those in its files, whether kept or not.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def record(self, i: int) -> Record:
        """Returns the annotations of image `i`, without decoding the image."""

    @abc.abstractmethod
    def pixels(self, i: int) -> Array:
        """Returns image `i` as HWC uint8 RGB."""

    def usable_instances(self, i: int) -> Instances:
        """Returns the objects of image `i` that training sees."""
        return usable_in(self.record(i))

    def usable_boxes(self, i: int) -> tuple[Array, Array]:
        instances = self.usable_instances(i)
        return instances.bbox, instances.label

    @property
    def mask_names(self) -> tuple[str, ...]:
        """Returns the name of each value of a mask, from 0."""
        is_taken = "background" in self.label_names
        return ("(background)" if is_taken else "background", *self.label_names)

    def mask(self, i: int) -> Array | None:
        """Returns the class mask of image `i`, as in a `Sample`, if the dataset has masks."""
        return None

    def sample(self, i: int) -> Sample:
        """Returns image `i` with the boxes that training sees."""
        return self._with_mask(Sample(self.pixels(i), self.usable_instances(i), self.mask(i)))

    def _with_mask(self, sample: Sample) -> Sample:
        """Gives a void mask to an image that lacks one, if the other images have masks."""
        if self.has_masks and sample.class_mask is None:
            return replace(sample, class_mask=np.full(sample.size, VOID, np.int16))
        return sample

    def load(self, i: int) -> tuple[Array, Array, Array]:
        """Returns what `self[i]` does, but with the image as `pixels` gives it."""
        sample = self.sample(i)
        return sample.image, sample.instances.bbox, sample.instances.label

    def get_example(self, i: int) -> tuple[Array, ...]:
        if self.has_masks and (sample := self.sample(i)).class_mask is not None:
            boxes, mask = sample.instances, sample.class_mask.astype(np.int32)
            return to_chw(sample.image), boxes.bbox, boxes.label, mask
        pixels, bbox, label = self.load(i)
        return to_chw(pixels), bbox, label

    def fingerprints(self) -> Array:
        """Returns a fingerprint for each image, which does not depend on its name."""
        files = [self.record(i).file for i in range(len(self))]
        if all(files):
            return fingerprints.of_files(list(map(str, files)))
        every = map(self.pixels, range(len(self)))
        return np.array([fingerprints.of_content(pixels.tobytes(), pixels) for pixels in every])

    def verify(self) -> list[Problem]:
        """Checks the image files. Returns all that was mended or skipped in this dataset."""
        return []


class PairDataset(DetectionDataset):
    """Lets a user's dataset of pairs without boxes be counted and scored as ours are."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        # A batch's images and labels are asked for one after the other, and must belong together.
        self._cached = functools.lru_cache(maxsize=8)(lambda i: self._convert(i, dataset[i]))

    @abc.abstractmethod
    def _convert(self, i: int, example: Any) -> Sample: ...

    def _where(self, i: int) -> str:
        return f"{type(self._dataset).__name__}[{i}]"

    def __len__(self) -> int:
        return len(self._dataset)

    def sample(self, i: int) -> Sample:
        return self._cached(i)

    def record(self, i: int) -> Record:
        return Record.of(None, i, self.sample(i).size, Instances.empty())

    def pixels(self, i: int) -> Array:
        return self.sample(i).image

    def mask(self, i: int) -> Array | None:
        return self.sample(i).class_mask
