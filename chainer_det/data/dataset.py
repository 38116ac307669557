"""What every detection dataset offers."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass, replace

import chainer
import numpy as np

from chainer_det.data.findings import Finding
from chainer_det.data.images import to_chw

Array = np.ndarray
Example = tuple[Array, Array, Array]


@dataclass(frozen=True)
class Record:
    """An image's annotations, difficult and crowd boxes included."""

    file: str | None  # None for a generated image.
    id: int | str
    size: tuple[int, int]  # Height and width.
    bbox: Array  # (R, 4) float32: y_min, x_min, y_max, x_max.
    label: Array  # (R,) int32.
    difficult: Array  # (R,) bool.
    crowd: Array  # (R,) bool.
    area: Array  # (R,) float32: as annotated, or else the box's.

    @classmethod
    def of_plain_boxes(cls, id: int, size: tuple[int, int], bbox: Array, label: Array) -> "Record":
        unset = np.zeros(len(bbox), bool)
        return cls(None, id, size, bbox, label, unset, unset, box_areas(bbox))

    @property
    def name(self) -> str:
        return self.file or f"image {self.id}"

    def only(self, keep: Array) -> "Record":
        columns = ("bbox", "label", "difficult", "crowd", "area")
        return replace(self, **{name: getattr(self, name)[keep] for name in columns})


class DetectionDataset(chainer.dataset.DatasetMixin, abc.ABC):
    """Yields `(img, bbox, label)`, without the boxes that training should not see."""

    label_names: tuple[str, ...]
    category_ids: Mapping[str, int | str] = {}  # By class name, where the format has its own.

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

    def load(self, i: int) -> Example:
        """As `self[i]`, but with the image as `pixels` gives it."""
        return self.pixels(i), *self.usable_boxes(i)

    def get_example(self, i: int) -> Example:
        pixels, bbox, label = self.load(i)
        return to_chw(pixels), bbox, label

    def verify(self) -> list[Finding]:
        """Check the image files. Returns all that was mended or passed over in this dataset."""
        return []


def box_areas(bbox: Array) -> Array:
    return (bbox[..., 2] - bbox[..., 0]) * (bbox[..., 3] - bbox[..., 1])


def paired_ious(first: Array, second: Array) -> Array:
    """The IoU of boxes at the same position. Leading axes broadcast."""
    ends = np.minimum(first[..., 2:], second[..., 2:])
    common = (ends - np.maximum(first[..., :2], second[..., :2])).clip(0).prod(axis=-1)
    return common / (box_areas(first) + box_areas(second) - common)


def clip_boxes(bbox: Array, size: tuple[int, int] | Array) -> tuple[Array, Array]:
    """The boxes cut to the image (one size, or one for each), and which still have an area."""
    clipped = np.clip(bbox, 0, np.tile(size, 2).astype(bbox.dtype))
    return clipped, (clipped[:, 2:] > clipped[:, :2]).all(axis=1)
