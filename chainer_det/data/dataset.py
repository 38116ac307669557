"""What every detection dataset offers."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import chainer
import numpy as np

from chainer_det.data import fingerprints
from chainer_det.data.images import to_chw
from chainer_det.data.validation.problems import Problem
from chainer_det.structures.boxes import Array, Size, box_areas
from chainer_det.structures.samples import VOID, Sample


class Dataset(Protocol):
    """What Chainer asks of a dataset. Its examples may be anything."""

    def __len__(self) -> int: ...

    def __getitem__(self, i: int, /) -> Any: ...


@dataclass(frozen=True)
class Record:
    """An image's annotations, difficult and crowd boxes included."""

    file: str | None  # None for a generated image.
    id: int | str
    size: Size  # Height and width.
    bbox: Array  # (R, 4) float32: y_min, x_min, y_max, x_max.
    label: Array  # (R,) int32.
    difficult: Array  # (R,) bool.
    crowd: Array  # (R,) bool.
    area: Array  # (R,) float32: as annotated, or else the box's.

    @classmethod
    def of_plain_boxes(cls, id: int, size: Size, bbox: Array, label: Array) -> "Record":
        unset = np.zeros(len(bbox), bool)
        return cls(None, id, size, bbox, label, unset, unset, box_areas(bbox))

    @property
    def name(self) -> str:
        return self.file or f"image {self.id}"

    def only(self, keep: Array) -> "Record":
        columns = ("bbox", "label", "difficult", "crowd", "area")
        return replace(self, **{name: getattr(self, name)[keep] for name in columns})


class DetectionDataset(chainer.dataset.DatasetMixin, abc.ABC):
    """Yields `(img, bbox, label)`, without the boxes that training should not see.

    If it `has_masks`, the mask follows as a fourth array.
    """

    label_names: tuple[str, ...]
    category_ids: Mapping[str, int | str] = {}  # By class name, where the format has its own.
    has_masks = False  # Even then, single images may have none.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def record(self, i: int) -> Record:
        """The annotations of image `i`, which is not decoded for this."""

    @abc.abstractmethod
    def pixels(self, i: int) -> Array:
        """Image `i` as HWC uint8 RGB."""

    def usable_boxes(self, i: int) -> tuple[Array, Array]:
        record = self.record(i)
        keep = ~(record.difficult | record.crowd)
        return record.bbox[keep], record.label[keep]

    @property
    def mask_names(self) -> tuple[str, ...]:
        """The name of each value of a mask, from 0."""
        is_taken = "background" in self.label_names
        return ("(background)" if is_taken else "background", *self.label_names)

    def mask(self, i: int) -> Array | None:
        """The class of each pixel of image `i`, as in a `Sample`, if the dataset has masks."""
        return None

    def sample(self, i: int) -> Sample:
        """Image `i` with the boxes that training sees."""
        return self._with_mask(Sample.of(self.pixels(i), *self.usable_boxes(i), self.mask(i)))

    def _with_mask(self, sample: Sample) -> Sample:
        """Among images with masks, one without gets a void one, so that examples are alike."""
        if self.has_masks and sample.mask is None:
            return replace(sample, mask=np.full(sample.size, VOID, np.int16))
        return sample

    def load(self, i: int) -> tuple[Array, Array, Array]:
        """As `self[i]`, but with the image as `pixels` gives it."""
        sample = self.sample(i)
        return sample.image, sample.bbox, sample.label

    def get_example(self, i: int) -> tuple[Array, ...]:
        if self.has_masks and (sample := self.sample(i)).mask is not None:
            return to_chw(sample.image), sample.bbox, sample.label, sample.mask.astype(np.int32)
        pixels, bbox, label = self.load(i)
        return to_chw(pixels), bbox, label

    def fingerprints(self) -> Array:
        """What each image is recognised by, whatever its name."""
        files = [self.record(i).file for i in range(len(self))]
        if all(files):
            return fingerprints.of_files(list(map(str, files)))
        every = map(self.pixels, range(len(self)))
        return np.array([fingerprints.of_content(pixels.tobytes(), pixels) for pixels in every])

    def verify(self) -> list[Problem]:
        """Check the image files. Returns all that was mended or passed over in this dataset."""
        return []
