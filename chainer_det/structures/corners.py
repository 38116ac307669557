"""Defines the field that holds rotated boxes, and measures their areas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np

from chainer_det.structures.affine import Affine, bounds_of
from chainer_det.structures.boxes import Array
from chainer_det.structures.instances import Field, Index
from chainer_det.structures.outlines import cut_polygon


@dataclass(frozen=True, eq=False)
class Corners(Field):
    """Each object's four corners. They may lie outside the image, and are never cut to it.

    Unequal scaling makes a parallelogram of a turned box, so the angles need not be right ones.
    """

    points: Array  # (R, 4, 2) float32: y and x, in order around the box. NaN in a blank row.

    @property
    def is_known(self) -> Array:
        return ~np.isnan(self.points[:, 0, 0])

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: Index) -> Self:
        return type(self)(self.points[index])

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return cls(np.concatenate([part.points for part in parts]))

    def blank(self, n: int) -> Self:
        return type(self)(np.full((n, 4, 2), np.nan, np.float32))

    def transformed(self, affine: Affine) -> Self:
        """Moves the corners. Those that run clockwise still do so in a mirrored image."""
        points = affine.points(self.points).astype(np.float32)
        return type(self)(points[:, [1, 0, 3, 2]] if affine.mirrors else points)

    def merged(self) -> Self:
        points = self.points[self.is_known]
        return type(self)(smallest_rectangle(points)[None]) if len(points) > 1 else self[:1]

    def bounds(self) -> Array:
        return bounds_of(self.points)

    def tolist(self) -> list[Any]:
        rows = self.points[..., ::-1].astype(float).round(3).tolist()
        return [row if is_known else None for row, is_known in zip(rows, self.is_known)]


def signed_area(polygon: Array) -> float:
    """Returns the area of (N, 2) points, which is positive if they run clockwise on the screen."""
    y, x = polygon.T
    return float(x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2


def common_areas(convex: Array, polygons: Array) -> Array:
    """Returns the area that each of the (R, N, 2) `polygons` shares with a convex one."""
    edges = (np.roll(convex, -1, axis=0) - convex) * np.sign(signed_area(convex))
    inward = edges[:, ::-1] * (1, -1)
    cuts = np.column_stack([inward, -(inward * convex).sum(axis=1)])
    return np.array([abs(signed_area(cut_polygon(polygon, cuts))) for polygon in polygons])


def smallest_rectangle(points: Array) -> Array:
    """Returns the (4, 2) corners of the turned box of least area around (..., 2) points."""
    xy = np.ascontiguousarray(points.reshape(-1, 2)[:, ::-1], np.float32)
    return cv2.boxPoints(cv2.minAreaRect(xy))[:, ::-1]
