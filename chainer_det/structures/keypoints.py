"""Defines the field that holds keypoints, with their names and the pairs that a mirror swaps."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from chainer_det.structures.affine import Affine
from chainer_det.structures.boxes import Array, Size
from chainer_det.structures.instances import Field, Index

UNLABELLED, HIDDEN, VISIBLE = 0, 1, 2  # COCO's values of visibility.

_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]")


@dataclass(frozen=True, eq=False)
class Keypoints(Field):
    """K named points for each object. A point that is not labelled has no meaningful place."""

    points: Array  # (R, K, 2) float32: y and x.
    visibility: Array  # (R, K): UNLABELLED, HIDDEN or VISIBLE. A model may give confidences.
    names: tuple[str, ...]
    mirrored: tuple[int, ...] | None  # The point that each becomes in a mirror, if that is known.

    @property
    def can_mirror(self) -> bool:
        return self.mirrored is not None

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: Index) -> Self:
        return replace(self, points=self.points[index], visibility=self.visibility[index])

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        """Matches the points by name. The names keep the order in which they are first met."""
        names = tuple(dict.fromkeys(name for part in parts for name in part.names))
        points = np.zeros((sum(map(len, parts)), len(names), 2), np.float32)
        visibility = np.zeros(points.shape[:2], np.result_type(*(p.visibility for p in parts)))
        start, mirrored = 0, dict[int, int]()
        for part in parts:
            rows, columns = slice(start, start + len(part)), list(map(names.index, part.names))
            points[rows, columns], visibility[rows, columns] = part.points, part.visibility
            start = rows.stop
            for column, other in zip(columns, part.mirrored or ()):
                mirrored.setdefault(column, columns[other])
        order = tuple(mirrored.get(column, -1) for column in range(len(names)))
        return cls(points, visibility, names, order if are_pairs(order) else None)

    def named(self, names: Sequence[str]) -> Self:
        """Returns these points in this order. Those that the field lacks are not labelled."""
        if tuple(names) == self.names:
            return self
        both = self.concat([replace(self, names=tuple(names), mirrored=None).blank(0), self])
        points, visibility = both.points[:, : len(names)], both.visibility[:, : len(names)]
        return type(self)(points, visibility, tuple(names), None)

    def blank(self, n: int) -> Self:
        points = np.zeros((n, len(self.names), 2), np.float32)
        visibility = np.zeros(points.shape[:2], self.visibility.dtype)
        return replace(self, points=points, visibility=visibility)

    def transformed(self, affine: Affine) -> Self:
        points, visibility = affine.points(self.points).astype(np.float32), self.visibility
        if affine.mirrors and self.mirrored:
            points, visibility = points[:, self.mirrored], visibility[:, self.mirrored]
        return replace(self, points=points, visibility=visibility)

    def clipped(self, size: Size) -> Self:
        """A point outside the image is no longer labelled."""
        inside = ((self.points >= 0) & (self.points <= size)).all(axis=2)
        return replace(self, visibility=self.visibility * inside)

    def merged(self) -> Self:
        """Each point comes from the piece that sees it best."""
        best = self.visibility.argmax(axis=0)[None], np.arange(len(self.names))
        return replace(self, points=self.points[best], visibility=self.visibility[best])

    def tolist(self) -> list[Any]:
        """Each row is COCO's flat list of x, y and visibility."""
        places = np.where(self.visibility[..., None], self.points[..., ::-1], 0).astype(float)
        return [
            [value for place, seen in zip(row, visibility) for value in (*place, seen)]
            for row, visibility in zip(places.round(3).tolist(), self.visibility.tolist())
        ]


def are_pairs(order: Sequence[int]) -> bool:
    """Returns whether `order` only swaps points in pairs, as a mirror does."""
    return all(0 <= j < len(order) and order[j] == i for i, j in enumerate(order))


def mirrored_by_name(names: Sequence[str]) -> tuple[int, ...] | None:
    """Pairs `left_eye` with `right_eye`. Returns None if the names do not tell the pairs.

    Names without any side, such as numbers, may still stand for points that a mirror swaps.
    """
    words = [tuple(map(str.casefold, _WORD.findall(name))) for name in names]
    positions = {own: position for position, own in enumerate(words)}
    order = tuple(positions.get(tuple(_OTHER_SIDE.get(w, w) for w in own), -1) for own in words)
    has_sides = order != tuple(range(len(names)))
    return order if are_pairs(order) and (has_sides or len(names) < 2) else None
