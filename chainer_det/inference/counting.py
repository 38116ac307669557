"""Counts the tracks that cross a line or stay in a zone. A track is at its box's centre."""

import abc
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from chainer_det.errors import UserError
from chainer_det.inference.result import DetectionResult
from chainer_det.structures.boxes import Array, Size

# A track must pass a border by this share of its box, so that a trembling box counts once.
_MARGIN = 0.15
_MEMORY = 600  # A track that is absent from this many results is forgotten.


class Event(NamedTuple):
    kind: str  # For a line: left, right, up or down. For a zone: enter or leave.
    track_id: int
    name: str  # The track's class.
    frame: int | None
    time: float | None
    seconds: float | None = None  # For `leave`: how long the track stayed.


@dataclass
class _Visitor:
    """Holds what a counter remembers of a track."""

    centre: Array
    last_seen: int = 0
    side: float = 0  # The side of the line on which the track was last beyond the margin.
    went_through: bool = False  # Its latest change of side was between the line's ends.
    entry: Event | None = None  # Its entry into the zone, while it stays there.
    latest: Event | None = None  # Its last sighting in the zone.


class TrackCounter(abc.ABC):
    """Takes the tracked results of one video in order.

    `points` are x and y in pixels, or in shares of the frame if none is above 1. `counts` has the
    totals so far, by class name and kind.
    """

    def __init__(self, points: ArrayLike, name: str) -> None:
        self.name, self._given = name, np.asarray(points, float)
        if self._given.size % 2 or not np.isfinite(self._given).all():
            raise UserError(f"{name}: each point needs an x and a y; got {points!r}")
        self._given = self.points = self._given.reshape(-1, 2)
        self.counts: Counter[tuple[str, str]] = Counter()
        self._visitors: dict[int, _Visitor] = {}
        self._n_results = 0

    def update(self, result: DetectionResult) -> list[Event]:
        """Returns what happened in this frame."""
        if result.track_ids is None:
            raise UserError("counting needs tracks; use `detector.stream(source, track=True)`")
        if not self._n_results:
            self._fit((result.image.shape[0], result.image.shape[1]))
        self._n_results += 1
        events: list[Event] = []
        for id, name, box in zip(
            result.track_ids.tolist(), result.names, result.xyxy.astype(float)
        ):
            if id >= 0:
                centre, now = (
                    (box[:2] + box[2:]) / 2,
                    Event("", id, name, result.frame, result.time),
                )
                visitor = self._visitors.setdefault(id, _Visitor(centre))
                events += self._move(visitor, centre, box[2:] - box[:2], now)
                visitor.centre, visitor.last_seen = centre, self._n_results
        return events + self._forget(self._n_results - _MEMORY)

    def finish(self) -> list[Event]:
        """Ends the video, and with it every stay."""
        return self._forget(self._n_results)

    @abc.abstractmethod
    def _move(self, visitor: _Visitor, centre: Array, size: Array, now: Event) -> Iterator[Event]:
        """Takes a track from `visitor.centre` to `centre`."""

    def _leave(self, visitor: _Visitor) -> Iterator[Event]:
        if (entry := visitor.entry) and (latest := visitor.latest):
            seconds = None if latest.time is None else latest.time - (entry.time or 0)
            yield latest._replace(kind="leave", name=entry.name, seconds=seconds)
        visitor.entry = None

    def _forget(self, until: int) -> list[Event]:
        gone = [id for id, visitor in self._visitors.items() if visitor.last_seen <= until]
        return [event for id in gone for event in self._leave(self._visitors.pop(id))]

    def _fit(self, size: Size) -> None:
        extent = np.array(size[::-1])
        self.points = self._given * (extent if self._given.max() <= 1 else 1)
        if (self.points.min(axis=0) >= extent).any() or (self.points.max(axis=0) <= 0).any():
            raise UserError(
                f"{self.name} lies outside the frame, which is {size[1]} wide and {size[0]} high"
            )


class LineCounter(TrackCounter):
    """Counts crossings: `left` and `right` over a steep line, and else `up` and `down`."""

    def __init__(self, points: ArrayLike, name: str = "line") -> None:
        super().__init__(points, name)
        if len(self.points) != 2 or (self.points[0] == self.points[1]).all():
            raise UserError(f"{name}: a line needs two different points, as x1,y1,x2,y2")

    def _move(self, visitor: _Visitor, centre: Array, size: Array, now: Event) -> Iterator[Event]:
        start, along = self.points[0], self.points[1] - self.points[0]
        normal = np.array([along[1], -along[0]]) / np.hypot(*along)
        before, after = (visitor.centre - start) @ normal, (centre - start) @ normal
        side = 1 if after >= 0 else -1
        if (before >= 0) != (after >= 0):
            crossing = visitor.centre + (centre - visitor.centre) * before / (before - after)
            visitor.went_through = 0 <= (crossing - start) @ along <= along @ along
        visitor.side = visitor.side or side
        if side != visitor.side and abs(after) > _MARGIN * size @ np.abs(normal):
            visitor.side = side
            if visitor.went_through:
                x, y = normal * side
                kind = (
                    ("left", "right")[int(x > 0)] if abs(x) > abs(y) else ("up", "down")[int(y > 0)]
                )
                self.counts[now.name, kind] += 1
                yield now._replace(kind=kind)


class ZoneCounter(TrackCounter):
    """Counts stays in a polygon. Two points are the opposite corners of a rectangle."""

    def __init__(self, points: ArrayLike, name: str = "zone") -> None:
        super().__init__(points, name)
        if len(self.points) == 2:
            (left, top), (right, bottom) = self.points
            corners = [[left, top], [right, top], [right, bottom], [left, bottom]]
            self._given = self.points = np.array(corners)
        if len(self.points) < 3 or np.linalg.matrix_rank(self.points - self.points[0]) < 2:
            raise UserError(
                f"{name}: a zone needs an area: a rectangle's two corners, or a polygon"
            )

    def _move(self, visitor: _Visitor, centre: Array, size: Array, now: Event) -> Iterator[Event]:
        depth = cv2.pointPolygonTest(self.points.astype(np.float32), centre.tolist(), True)
        if depth >= 0:
            visitor.latest = now
            if not visitor.entry:
                visitor.entry = now._replace(kind="enter")
                self.counts[now.name, "stay"] += 1
                yield visitor.entry
        elif depth < -_MARGIN * size.mean():
            yield from self._leave(visitor)
