"""Masks from the outlines of objects: polygons and COCO's run lengths."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import hotcoco
import msgspec
import numpy as np

from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.samples import VOID

_FAR = 1e6  # In pixels. No corner of a real polygon lies this far out.


class RunLengths(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[int]


# Polygons as x1, y1, x2, y2 and so on. Some tools write a single one without the outer list.
Segmentation = list[list[float] | float] | RunLengths | None


@dataclass(frozen=True)
class Outlines:
    """All objects' outlines as COCO's JSON in one block of bytes, parsed when an image is read.

    The arrays have a row for each object. They are sorted by image, and then large objects first.
    """

    text: bytes
    span: Array  # (M, 2): where in `text` the outline lies.
    image: Array
    label: Array
    bbox: Array  # (M, 4), in the outlines' units.
    line: Array
    normalized: bool  # Whether coordinates are shares of the image's size.

    def only_images(self, keep: Array) -> "Outlines":
        rows = keep[self.image]
        columns = {name: getattr(self, name)[rows] for name in ("span", "label", "bbox", "line")}
        return replace(self, image=(np.cumsum(keep) - 1)[self.image[rows]], **columns)

    def only_classes(self, keep: Array) -> "Outlines":
        rows = keep[self.label]
        columns = {name: getattr(self, name)[rows] for name in ("span", "image", "bbox", "line")}
        return replace(self, label=(np.cumsum(keep) - 1)[self.label[rows]], **columns)

    def rows_of(self, image: int) -> range:
        return range(*np.searchsorted(self.image, [image, image + 1]))

    def runs(self, row: int, size: Size) -> dict[str, object] | None:
        """An object's pixels, or None if it has only a box. Raises a ValueError if faulty."""
        start, stop = self.span[row]
        shape = msgspec.json.decode(self.text[start:stop], type=Segmentation)
        if isinstance(shape, RunLengths):
            return _checked_runs(shape, size)
        parts = [part for part in shape or () if isinstance(part, list)]
        parts.append([value for value in shape or () if not isinstance(value, list)])
        if any(len(part) % 2 for part in parts):
            raise ValueError("a polygon has an odd number of coordinates")
        polygons = [np.reshape(part, (-1, 2)) * self._unit(size) for part in parts if len(part) > 4]
        if any(np.abs(polygon).max() > _FAR for polygon in polygons):
            raise ValueError("a polygon lies far outside the image")
        return _runs_of([p.ravel().tolist() for p in polygons], size) if polygons else None

    def mask(self, image: int, size: Size) -> Array | None:
        """Small objects cover large ones. An object without an outline leaves its box void.

        None if the image has objects, and none of them has an outline.
        """
        mask, outlined = np.zeros(size, np.int16), []
        for row in (rows := self.rows_of(image)):
            if (runs := self.runs(row, size)) is not None:
                outlined.append((self.label[row], runs))
            else:
                corners = self.bbox[row].reshape(2, 2) * self._unit(size)[::-1]
                (top, left), (bottom, right) = np.rint(corners).clip(0, size).astype(int)
                mask[top:bottom, left:right] = VOID
        for label, group in itertools.groupby(outlined, key=lambda pair: pair[0]):
            mask[_pixels_of(hotcoco.mask.merge([runs for _, runs in group]))] = label + 1
        return mask if outlined or not rows else None

    def _unit(self, size: Size) -> Array:
        return np.array(size[::-1] if self.normalized else (1, 1))


class OutlineList:
    """Gathers one outline for each box of a dataset, in the boxes' order."""

    def __init__(self) -> None:
        self._text, self._ends = bytearray(), array("q", [0])

    def add(self, segmentation: bytes | msgspec.Raw) -> None:
        self._text += segmentation
        self._ends.append(len(self._text))

    def finish(
        self, image: Array, label: Array, bbox: Array, line: Array, normalized: bool = False
    ) -> Outlines:
        order = np.lexsort((-(bbox[:, 2:] - bbox[:, :2]).prod(axis=1), image))
        span = np.column_stack([self._ends[:-1], self._ends[1:]])
        span, image, label, bbox, line = (rows[order] for rows in (span, image, label, bbox, line))
        return Outlines(bytes(self._text), span, image, label, bbox, line, normalized)


def covered_by(polygons: Sequence[list[float]], size: Size) -> Array:
    """Which pixels lie in any of the polygons, by COCO's rule."""
    return _pixels_of(_runs_of(polygons, size))


def _runs_of(polygons: Sequence[list[float]], size: Size) -> dict[str, object]:
    return hotcoco.mask.merge(hotcoco.mask.frPyObjects(polygons, *size))


def _pixels_of(runs: dict[str, object]) -> Array:
    return np.asarray(hotcoco.mask.decode(runs), bool)


def _checked_runs(shape: RunLengths, size: Size) -> dict[str, object]:
    if shape.size != size:
        raise ValueError(
            f"its size is {shape.size[1]}x{shape.size[0]}, but the image is {size[1]}x{size[0]}"
        )
    runs: dict[str, object] = {"size": list(size), "counts": shape.counts}
    hotcoco.mask.area(runs)  # Raises for counts that are garbled or exceed the image.
    try:  # It accepts too few pixels. Whole counts are those that a pixel less would not hold.
        hotcoco.mask.area(runs | {"size": [size[0] * size[1] - 1, 1]})
    except ValueError:
        return runs
    raise ValueError("its run lengths add up to fewer pixels than the image has")
