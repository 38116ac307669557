"""Writes tracks in MOT's text format, and what counters make of them as CSV tables."""

import contextlib
import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from chainer_det.data.frames import Location, public_name
from chainer_det.drawing.counters import Overlays
from chainer_det.inference.counting import Event, TrackCounter
from chainer_det.inference.result import DetectionResult
from chainer_det.inference.sinks.base import Sink
from chainer_det.inference.sinks.table import encode_rows
from chainer_det.inference.sources import Source
from chainer_det.outputs import Outputs, writing_to

TRACKS, COUNTS, EVENTS = "tracks", "counts.csv", "events.csv"

_COUNT_HEADINGS = ("source", "counter", "class", "kind", "count", "mean_seconds")
_EVENT_HEADINGS = ("source", "counter", "class", "kind", "track_id", "frame", "time", "seconds")


class MOTFiles(Sink):
    """Writes one file for each video, and for each folder of images."""

    def __init__(self, folder: Path, outputs: Outputs, media: Mapping[Location, str]) -> None:
        self._folder, self._outputs = folder, outputs
        self._names = {public_name(location): name for location, name in media.items()}
        outputs.require_writable(folder)

    @contextlib.contextmanager
    def receiving(self, source: Source) -> Iterator[None]:
        name = self._names.get(source.name) or f"{Path(source.name).resolve().name}.txt"
        self._path = (self._folder / name).with_suffix(".txt")
        with contextlib.ExitStack() as self._opened:
            self._write: Callable[[bytes], int] | None = None
            yield

    def add(self, result: DetectionResult) -> None:
        if not self._write:  # It opens late, so that a run without a result replaces nothing.
            self._path = self._outputs.claim_free_name(self._path)
            self._write = self._opened.enter_context(self._outputs.open(self._path)).write
        for one in result:
            if one.track_id >= 0:
                left, top, right, bottom = one.xyxy
                box = f"{left:.2f},{top:.2f},{right - left:.2f},{bottom - top:.2f}"
                row = f"{(result.frame or 0) + 1},{one.track_id},{box},{one.score:.4f},-1,-1,-1\n"
                with writing_to(self._path):
                    self._write(row.encode())


class Counts(Sink):
    """Feeds new copies of `counters` with each source. `totals` has the rows of `counts.csv`."""

    def __init__(self, folder: Path, outputs: Outputs, counters: Sequence[TrackCounter]) -> None:
        self._folder, self._outputs, self._blank = folder, outputs, counters
        self.totals: list[dict[str, Any]] = []
        for name in (COUNTS, EVENTS):
            outputs.claim(folder / name)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._outputs.open(self._folder / EVENTS) as self._events:
            self._events.write(encode_rows([_EVENT_HEADINGS]))
            yield
            rows = [list(row.values()) for row in self.totals]
            self._outputs.write(self._folder / COUNTS, encode_rows([_COUNT_HEADINGS, *rows]))

    @contextlib.contextmanager
    def receiving(self, source: Source) -> Iterator[None]:
        self._source, self._counters = source.name, copy.deepcopy(self._blank)
        self._seconds: dict[tuple[str, str], float] = defaultdict(float)
        yield
        for counter in self._counters:
            self._write(counter, counter.finish())
            for (name, kind), count in sorted(counter.counts.items()) or [(("", ""), 0)]:
                seconds = self._seconds.get((counter.name, name))
                mean = seconds and round(seconds / count, 3)
                row = (source.name, counter.name, name, kind, count, mean)
                self.totals.append(dict(zip(_COUNT_HEADINGS, row)))

    def add(self, result: DetectionResult) -> None:
        for counter in self._counters:
            self._write(counter, counter.update(result))

    def overlays(self) -> Overlays:
        """Returns what to draw for each counter now."""
        return [(c.points, [c.name, *_describe(c.counts)]) for c in self._counters]

    def _write(self, counter: TrackCounter, events: Sequence[Event]) -> None:
        for kind, track_id, name, frame, *times in events:
            if times[1] is not None:
                self._seconds[counter.name, name] += times[1]
            rounded = [value and round(value, 3) for value in times]
            row = (self._source, counter.name, name, kind, track_id, frame, *rounded)
            with writing_to(self._folder / EVENTS):
                self._events.write(encode_rows([row]))


def _describe(counts: Counter[tuple[str, str]]) -> list[str]:
    return [f"{name} {kind}: {count}" for (name, kind), count in sorted(counts.most_common(10))]
