"""Gathers what annotation files say about their objects besides the box."""

import math
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

import msgspec
import numpy as np

from chainer_det.structures.corners import Corners, smallest_rectangle
from chainer_det.structures.instances import Column
from chainer_det.structures.keypoints import Keypoints, mirrored_by_name
from chainer_det.structures.outlines import Outlines, Segmentation

FieldName = Literal["outlines", "corners", "keypoints"]
Keypoint = tuple[float, float, int]  # x, y and visibility.


class FieldList:
    """Keeps the fields that are `wanted`, and notes which are `available`.

    A reader adds what it has for a row, which is a box's number. The other rows stay blank.
    Coordinates are x1, y1, x2, y2 and so on, in the units of the file's boxes.
    """

    def __init__(self, wanted: Collection[str] = ()) -> None:
        self.wanted, self.available = wanted, set[str]()
        self._outlines: dict[int, bytes | msgspec.Raw] = {}
        self._corners = array("d")  # For each: the row and eight coordinates.
        self._keypoints = array("d")  # For each: the row, the column, x, y and visibility.
        self._columns: dict[str, int] = {}
        self._mirrored: tuple[int, ...] | None = None

    def name_keypoints(self, names: Iterable[str], mirrored: Sequence[int] | None = None) -> None:
        """Sets the order of the names. Without `mirrored`, the pairs are told from the names."""
        for name in names:
            self._columns.setdefault(name, len(self._columns))
        self._mirrored = None if mirrored is None else tuple(mirrored)

    def add_outline(self, row: int, outline: Segmentation | msgspec.Raw) -> None:
        self.available.add("outlines")
        if "outlines" in self.wanted:
            self._outlines[row] = msgspec.json.encode(outline)

    def add_corners(self, row: int, coordinates: Sequence[float], is_turned: bool = True) -> None:
        """Adds four corners. Only a box that `is_turned` makes the field `available`."""
        if is_turned:
            self.available.add("corners")
        if "corners" in self.wanted:
            self._corners.extend((row, *coordinates))

    def add_keypoints(self, row: int, points: Mapping[str, Keypoint]) -> None:
        for name, (x, y, visibility) in points.items():
            column = self._columns.setdefault(name, len(self._columns))
            if visibility and math.isfinite(x + y):
                self.available.add("keypoints")
                if "keypoints" in self.wanted:
                    self._keypoints.extend((row, column, x, y, visibility))

    def finish(self, n_rows: int) -> dict[str, Column]:
        fields: dict[str, Column] = {}
        if "outlines" in self.wanted:
            fields["outlines"] = Outlines.of_json(
                [self._outlines.get(i, b"") for i in range(n_rows)]
            )
        if "corners" in self.wanted:
            table, points = np.reshape(self._corners, (-1, 9)), np.full((n_rows, 4, 2), np.nan, "f")
            points[table[:, 0].astype(int)] = table[:, 1:].reshape(-1, 4, 2)[..., ::-1]
            fields["corners"] = Corners(points)
        if "keypoints" in self.wanted:
            table, names = np.reshape(self._keypoints, (-1, 5)), tuple(self._columns)
            points = np.zeros((n_rows, len(names), 2), np.float32)
            visibility = np.zeros(points.shape[:2], np.int8)
            row, column = table[:, :2].T.astype(int)
            points[row, column], visibility[row, column] = table[:, [3, 2]], table[:, 4]
            mirrored = self._mirrored or mirrored_by_name(names)
            fields["keypoints"] = Keypoints(points, visibility, names, mirrored)
        return fields


def corners_around(outlines: Outlines, corners: Corners) -> Corners:
    """Gives each object that has an outline and no turned box the smallest one around it."""
    points = corners.points.copy()
    for row in np.flatnonzero(~corners.is_known).tolist():
        if len(outline := outlines.points(row)):
            points[row] = smallest_rectangle(outline)
    return Corners(points)
