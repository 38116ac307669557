"""What goes into a detector and what comes out, for one image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from chainer_det.structures.boxes import Array, Size, clip_boxes

VOID = -1  # In a mask: no class is known here.


@dataclass(frozen=True)
class Sample:
    """An annotated image. Augmentations change it through a `Scene`."""

    image: Array  # (H, W, 3) uint8 RGB.
    bbox: Array  # (R, 4) float32.
    label: Array  # (R,) int32.
    difficult: Array  # (R,) bool.
    crowd: Array  # (R,) bool.
    mask: Array | None = None  # (H, W) int16: 0 for the background, a label plus 1, or VOID.

    @classmethod
    def of(cls, image: Array, bbox: Array, label: Array, mask: Array | None = None) -> Self:
        """With no box flagged."""
        unset = np.zeros(len(bbox), bool)
        return cls(image, bbox, label, unset, unset, mask)

    @classmethod
    def with_boxes_of(cls, parts: Sequence["Sample"], image: Array, mask: Array | None) -> Self:
        """An image that was made from `parts`, whose boxes are already in its coordinates."""
        columns = zip(*((part.bbox, part.label, part.difficult, part.crowd) for part in parts))
        bbox, label, difficult, crowd = map(np.concatenate, columns)
        return cls(image, bbox, label, difficult, crowd, mask)

    @property
    def size(self) -> Size:
        return self.image.shape[0], self.image.shape[1]

    def only(self, keep: Array) -> Self:
        """With the boxes that `keep` selects."""
        return replace(
            self,
            bbox=self.bbox[keep],
            label=self.label[keep],
            difficult=self.difficult[keep],
            crowd=self.crowd[keep],
        )


@dataclass(frozen=True)
class Detections:
    """What a model found in an image."""

    bbox: Array  # (R, 4) float32.
    label: Array  # (R,) int32.
    score: Array  # (R,) float32.
    mask: Array | None = None  # As a sample's.

    @classmethod
    def joined(cls, parts: Sequence["Detections"]) -> Self:
        """The boxes of all `parts`, without a mask."""
        return cls(*map(np.concatenate, zip(*((p.bbox, p.label, p.score) for p in parts))))

    def __len__(self) -> int:
        return len(self.bbox)

    def only(self, keep: Array) -> Self:
        return replace(self, bbox=self.bbox[keep], label=self.label[keep], score=self.score[keep])

    def best(self, limit: int | None) -> Self:
        """The `limit` highest scores, in their present order."""
        if limit is None or len(self) <= limit:
            return self
        return self.only(np.sort(np.argsort(-self.score, kind="stable")[:limit]))

    def scaled(self, factors: Array) -> Self:
        """With the boxes stretched along y and x."""
        return replace(self, bbox=self.bbox * np.tile(factors, 2).astype(np.float32))

    def clipped(self, size: Size) -> Self:
        """Cut to the image, without the boxes that lie outside it."""
        bbox, has_area = clip_boxes(self.bbox, size)
        return replace(self, bbox=bbox).only(has_area)


def as_chainercv(found: Sequence[Detections]) -> tuple[list[Array], list[Array], list[Array]]:
    """What ChainerCV's `predict` returns: the boxes, labels and scores of each image."""
    return [d.bbox for d in found], [d.label for d in found], [d.score for d in found]
