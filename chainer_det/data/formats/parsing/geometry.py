"""Turns shapes, and finds the upright box around them, as x_min, y_min, x_max, y_max."""

import cmath
import math
from collections.abc import Sequence

XYXY = tuple[float, float, float, float]

ROTATED = "rotated boxes replaced by the upright box around them"
ANGLE_IGNORED = "boxes read as upright, though they have an angle or rotation of unknown meaning"
SCORED = "boxes with a confidence below 1, taken as certain; are they a model's predictions?"


def around_centre(x: float, y: float, width: float, height: float) -> XYXY:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def around_rotated(box: Sequence[float], radians: float) -> XYXY:
    """Returns the upright box around one that is turned about its centre, in either direction."""
    left, top, right, bottom = box
    if min(right - left, bottom - top) <= 0:  # It stays empty or inverted, and is reported as that.
        return left, top, right, bottom
    return around_points(turned_box(box, radians))


def turned(points: Sequence[float], radians: float, centre: Sequence[float]) -> list[float]:
    """Turns x1, y1, x2, y2 and so on about the point `centre`, clockwise on the screen."""
    turn, middle = cmath.rect(1, radians), complex(*centre)
    moved = ((complex(x, y) - middle) * turn + middle for x, y in zip(points[::2], points[1::2]))
    return [value for point in moved for value in (point.real, point.imag)]


def turned_box(box: Sequence[float], radians: float) -> list[float]:
    """Returns the four corners of a box that is turned about its centre."""
    left, top, right, bottom = box
    centre = (left + right) / 2, (top + bottom) / 2
    return turned((left, top, right, top, right, bottom, left, bottom), radians, centre)


def ellipse(x: float, y: float, rx: float, ry: float, radians: float = 0) -> list[float]:
    """Returns a polygon of 64 corners that follows the ellipse."""
    circle = (cmath.rect(1, math.tau * i / 64) for i in range(64))
    return turned([v for z in circle for v in (x + rx * z.real, y + ry * z.imag)], radians, (x, y))


def around_points(coordinates: Sequence[float]) -> XYXY:
    """Returns the box around the points x1, y1, x2, y2 and so on."""
    xs, ys = coordinates[0::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)
