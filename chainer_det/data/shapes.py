"""Generates a dataset of shapes, for trying things out without a download."""

from collections.abc import Sequence

import cv2
import numpy as np

from chainer_det.config.kinds import Count, Natural
from chainer_det.data.dataset import DetectionDataset
from chainer_det.data.fields import FieldList, FieldName
from chainer_det.data.fingerprints import of_content
from chainer_det.runtime.streams import stream
from chainer_det.structures.affine import bounds_of
from chainer_det.structures.boxes import Array, box_areas
from chainer_det.structures.corners import smallest_rectangle
from chainer_det.structures.instances import Column, Instances
from chainer_det.structures.keypoints import VISIBLE
from chainer_det.structures.run_lengths import Patch
from chainer_det.structures.samples import Record

_SUBPIXEL_BITS = 4


def _outline(radii: list[float], repeats: int) -> Array:
    """Returns a polygon whose corners lie at these distances from its centre, in turn."""
    radius = np.tile(radii, repeats)
    angle = np.linspace(0, 2 * np.pi, len(radius), endpoint=False)
    return np.stack([-radius * np.cos(angle), radius * np.sin(angle)], axis=1)


_ARM = [(-1, -0.33), (-1, 0.33), (-0.33, 0.33)]
_OUTLINES = {
    "circle": _outline([1], 32),
    "square": np.array([(-0.8, -0.8), (-0.8, 0.8), (0.8, 0.8), (0.8, -0.8)]),
    "triangle": _outline([1.15], 3),
    "star": _outline([1.1, 0.45], 5),
    "cross": np.concatenate(
        [np.array(_ARM) @ np.linalg.matrix_power([[0, -1], [1, 0]], turn) for turn in range(4)]
    ),
}


class Shapes(DetectionDataset):
    """Tilted, stretched shapes of any colour among lines and specks.

    Splits of different names share no image. A shape's keypoints are its centre and its top.
    """

    label_names = tuple(_OUTLINES)

    def __init__(
        self,
        split: str = "train",
        length: Count = 2000,
        size: Count = 128,
        seed: Natural = 0,
        masks: bool = False,
        fields: Sequence[FieldName] = (),
    ) -> None:
        if size < 32:
            raise ValueError(f"size must be at least 32, got {size}")
        self.split, self.length, self.size, self.seed = split, length, size, seed
        self.has_masks, self.available_fields = masks, frozenset(fields)
        self.fields = self._fields([])

    def __len__(self) -> int:
        return self.length

    def record(self, i: int) -> Record:
        outlines, label = self._layout(i)
        bbox = np.array([bounds_of(outline) for outline in outlines], np.float32)
        objects = Instances(bbox, label, **self._fields(outlines))
        return Record.of(None, range(len(self))[i], (self.size, self.size), objects)

    def _fields(self, outlines: list[Array]) -> dict[str, Column]:
        fields = FieldList(self.available_fields)
        fields.name_keypoints(("centre", "top"), (0, 1))
        for row, outline in enumerate(outlines if fields.wanted else ()):
            (y, x), (top, top_x) = outline.mean(axis=0), outline[outline[:, 0].argmin()]
            fields.add_outline(row, [outline[:, ::-1].ravel().tolist()])
            fields.add_corners(row, smallest_rectangle(outline)[:, ::-1].ravel().tolist())
            fields.add_keypoints(row, {"centre": (x, y, VISIBLE), "top": (top_x, top, VISIBLE)})
        return fields.finish(len(outlines))

    def pixels(self, i: int) -> Array:
        rng, size = self._stream("paint", i), self.size
        patches = rng.integers(40, 216, (4, 4, 3), np.uint8)
        image = cv2.resize(patches, (size, size), interpolation=cv2.INTER_CUBIC)
        for x0, y0, x1, y1 in rng.integers(0, size, (10, 4)).tolist():
            cv2.line(image, (x0, y0), (x1, y1), rng.integers(0, 256, 3).tolist(), 1, cv2.LINE_AA)
        for x, y in rng.integers(0, size, (20, 2)).tolist():
            cv2.circle(image, (x, y), max(1, size // 80), rng.integers(0, 256, 3).tolist(), -1)
        for outline in self._layout(i)[0]:
            y, x = outline.mean(axis=0).astype(int)
            colours = rng.integers(0, 256, (3, 3))
            colour = colours[
                np.abs(colours - patches[y * 4 // size, x * 4 // size]).sum(1).argmax()
            ]
            # OpenCV counts from pixel centres; boxes count from pixel edges.
            corners = np.rint((outline[:, ::-1] - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
            cv2.fillPoly(image, [corners], colour.tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)
        noise = rng.integers(-10, 11, image.shape, np.int16)
        return (image + noise).clip(0, 255).astype(np.uint8)

    def mask(self, i: int) -> Array | None:
        if not self.has_masks:
            return None
        mask = np.zeros((self.size, self.size), np.int16)
        for outline, label in zip(*self._layout(i)):
            Patch.of_shapes([outline], (self.size, self.size)).paint(mask, label + 1)
        return mask

    def fingerprints(self) -> Array:
        keys = (f"Shapes {self.seed} {self.split} {self.size} {i}" for i in range(len(self)))
        return np.array([of_content(key.encode()) for key in keys])

    def _stream(self, purpose: str, i: int) -> np.random.Generator:
        return stream(self.seed, f"shapes {purpose} {self.split}", range(len(self))[i])

    def _layout(self, i: int) -> tuple[list[Array], Array]:
        rng = self._stream("layout", i)
        outlines: list[Array] = []
        labels = []
        for label in rng.integers(len(_OUTLINES), size=rng.integers(1, 7)):
            angle = rng.uniform(-0.4, 0.4)
            turn = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
            radii = self.size * rng.uniform(0.09, 0.24) * rng.uniform(0.8, 1.2, 2)
            outline = _OUTLINES[self.label_names[label]] * radii @ turn
            outline += rng.uniform(-outline.min(axis=0), self.size - outline.max(axis=0))
            if all(_covered_share(outline, other) < 0.15 for other in outlines):
                outlines.append(outline)
                labels.append(label)
        return outlines, np.array(labels, np.int32)


def _covered_share(first: Array, second: Array) -> float:
    boxes = np.stack([bounds_of(first), bounds_of(second)])
    common = (boxes[:, 2:].min(axis=0) - boxes[:, :2].max(axis=0)).clip(0).prod()
    return common / box_areas(boxes).min()
