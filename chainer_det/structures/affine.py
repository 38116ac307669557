"""Maps an image's plane affinely. A point is `(y, x)` in pixels, from the top left corner."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from chainer_det.structures.boxes import Array, Size

_CORNERS = np.array([[0, 1], [0, 3], [2, 3], [2, 1]])  # Of a box, clockwise from the top left.


@dataclass(frozen=True)
class Affine:
    """Maps `(y, x)` to `(yy * y + yx * x + dy, xy * y + xx * x + dx)`.

    It holds plain numbers, since the loader makes several for every example.
    """

    yy: float = 1
    yx: float = 0
    xy: float = 0
    xx: float = 1
    dy: float = 0
    dx: float = 0

    @classmethod
    def scale(cls, factors: ArrayLike, shift: ArrayLike = (0, 0)) -> Self:
        """Stretches along y and x, and then adds `shift`."""
        (yy, xx), (dy, dx) = np.asarray(factors).tolist(), np.asarray(shift).tolist()
        return cls(yy, 0, 0, xx, dy, dx)

    @classmethod
    def shift(cls, shift: ArrayLike) -> Self:
        return cls.scale((1, 1), shift)

    @classmethod
    def flip(cls, axis: int, size: Size) -> Self:
        """Mirrors an image of `size` top to bottom (axis 0) or left to right (axis 1)."""
        return cls(xx=-1, dx=size[1]) if axis else cls(yy=-1, dy=size[0])

    @classmethod
    def transpose(cls) -> Self:
        return cls(0, 1, 1, 0)

    @classmethod
    def rotation(cls, radians: float, centre: tuple[float, float]) -> Self:
        """Turns about `centre`, clockwise on the screen."""
        cos, sin, (y, x) = math.cos(radians), math.sin(radians), centre
        return cls(cos, sin, -sin, cos, y - cos * y - sin * x, x + sin * y - cos * x)

    @property
    def matrix(self) -> Array:
        """The (2, 3) matrix that multiplies `(y, x, 1)`."""
        return np.array([[self.yy, self.yx, self.dy], [self.xy, self.xx, self.dx]], np.float64)

    @property
    def mirrors(self) -> bool:
        return self.yy * self.xx < self.yx * self.xy

    @property
    def keeps_boxes_upright(self) -> bool:
        return self.yx == self.xy == 0 or self.yy == self.xx == 0

    def points(self, points: Array) -> Array:
        """Maps an array of shape (..., 2), and returns float64."""
        matrix = self.matrix
        return points @ matrix[:, :2].T + matrix[:, 2]

    def boxes(self, bbox: Array) -> Array:
        """Returns the upright float32 boxes around the mapped (R, 4) boxes."""
        if not self.keeps_boxes_upright:
            return bounds_of(self.points(corners_of(bbox))).astype(np.float32)
        along_y, along_x = self.yy + self.yx, self.xy + self.xx
        y, x = (1, 0) if self.yx else (0, 1)
        y, x = y + 2 * (along_y < 0), x + 2 * (along_x < 0)  # The columns that become the minima.
        if (y, x) != (0, 1):
            bbox = bbox.take((y, x, y ^ 2, x ^ 2), axis=1)
        factors, shift = np.array([[along_y, along_x] * 2, [self.dy, self.dx] * 2], np.float64)
        return (bbox * factors + shift).astype(np.float32)


def corners_of(bbox: Array) -> Array:
    """Returns the (R, 4, 2) corners of (R, 4) boxes, clockwise from the top left."""
    return bbox[:, _CORNERS]


def bounds_of(points: Array) -> Array:
    """Returns the upright box around each set of points: (..., N, 2) becomes (..., 4)."""
    return np.concatenate([points.min(axis=-2), points.max(axis=-2)], axis=-1)
