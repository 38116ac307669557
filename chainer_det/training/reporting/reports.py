"""Shows a run's progress as a table, a bar and plots. None of them has state to save."""

import math
import sys
import time
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path

import chainer
import numpy as np
from chainer.training import Trainer

from chainer_det.config.kinds import Count
from chainer_det.runs.file_names import literal
from chainer_det.runtime.progress import Bar, is_terminal
from chainer_det.training.reporting.log_report import find_log
from chainer_det.training.timing.timeline import Timeline

RECENT_SECONDS = 60  # The ETA follows the speed over this time.
PLOTTED_STRETCHES = 700  # A plot has about this many columns of pixels.


class PrintReport(chainer.training.Extension):
    """Prints each new log entry as a row of a table."""

    def __init__(self, entries: Sequence[str] = ("iteration", "epoch", "lr", "main/loss")) -> None:
        self._widths = {key: max(len(key), 10) for key in entries}
        self._n_shown = 0
        self._has_header = False

    def initialize(self, trainer: Trainer) -> None:
        self._n_shown = len(find_log(trainer).log)

    def __call__(self, trainer: Trainer) -> None:
        log = find_log(trainer).log
        for entry in log[self._n_shown :]:
            if not self._has_header:
                self._print({key: key for key in self._widths})
                self._has_header = True
            self._print({k: f"{v:.5g}" if isinstance(v, float) else v for k, v in entry.items()})
        self._n_shown = len(log)

    def _print(self, cells: Mapping[str, object]) -> None:
        row = "  ".join(f"{cells.get(key, '')!s:{width}}" for key, width in self._widths.items())
        with Bar.external_write_mode(sys.stdout):
            print(row.rstrip(), flush=True)


class ProgressBar(chainer.training.Extension):
    """Shows a bar on a terminal. In a batch job's log, it prints a line every half minute."""

    priority = chainer.training.PRIORITY_READER - 10

    def __init__(self, update_interval: Count = 1, bar_length: Count = 30) -> None:
        self._update_interval, self._bar_length = update_interval, bar_length
        self._bar: Bar | None = None
        self._recent: deque[tuple[int, float]] = deque()  # Iterations, and when they ended.
        self._shown_at = 0.0

    def __call__(self, trainer: Trainer) -> None:
        iteration, now = trainer.updater.iteration, time.monotonic()
        if not self._recent:  # The first iteration is slow, and stays out of the estimate.
            self._shown_at = now
            self._bar = self._open_bar(trainer) if is_terminal(sys.stdout) else None
        self._recent.append((iteration, now))
        while len(self._recent) > 2 and now - self._recent[1][1] > RECENT_SECONDS:
            self._recent.popleft()
        if iteration % self._update_interval:
            return
        if self._bar is not None:
            self._bar.total = _length(trainer)  # It is an estimate under a time limit.
            self._bar.update(iteration - self._bar.n)
        elif now - self._shown_at > 30:
            self._shown_at = now
            speed = (iteration - self._recent[0][0]) / (now - self._recent[0][1])
            print(_progress_line(iteration, _length(trainer), speed), flush=True)

    def finalize(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _open_bar(self, trainer: Trainer) -> Bar:
        length = _length(trainer)
        layout = f"{{l_bar}}{{bar:{self._bar_length}}}{{r_bar}}" if length else None
        start = trainer.updater.iteration
        return Bar(total=length, initial=start, file=sys.stdout, smoothing=0.02, bar_format=layout)


def _length(trainer: Trainer) -> int | None:
    return Timeline.of(trainer).length if trainer.stop_trigger.has_end else None


def _progress_line(iteration: int, length: int | None, speed: float) -> str:
    if length is None:
        return f"iteration {iteration}, {speed:.3g}/s"
    left = timedelta(seconds=math.ceil((length - iteration) / speed))
    return f"{iteration / length:4.0%} {iteration}/{length}, {speed:.3g}/s, ETA {left}"


class PlotReport(chainer.training.Extension):
    """Plots `y_keys` from the log."""

    trigger = (0.1, "run")

    def __init__(
        self,
        y_keys: str | Sequence[str],
        x_key: str = "iteration",
        filename: str = "plot.png",
        marker: str | None = None,
        grid: bool = True,
    ) -> None:
        self._y_keys = [y_keys] if isinstance(y_keys, str) else y_keys
        self._x_key, self.filename, self._marker, self._grid = x_key, filename, marker, grid
        self.output_templates = [literal(filename)]
        self._points = {key: array("d") for key in self._y_keys}  # x, y, x, y, ...
        self._n_read = 0

    def __call__(self, trainer: Trainer) -> None:
        from chainer_det.drawing.curves import plot_curves  # Matplotlib is slow to import.

        log = find_log(trainer).log
        for entry in log[self._n_read :]:
            for key, points in self._points.items():
                if entry.get(self._x_key) is not None and entry.get(key) is not None:
                    points.extend((entry[self._x_key], entry[key]))
        self._n_read = len(log)
        if curves := {key: _outline(points) for key, points in self._points.items() if points}:
            plot_curves(
                curves, self._x_key, Path(trainer.out, self.filename), self._marker, self._grid
            )


def _outline(flat_points: Sequence[float]) -> list[tuple[float, float]]:
    """Thin out a long curve, keeping the lowest and highest point of each short stretch."""
    points = np.array(flat_points).reshape(-1, 2)
    if (length := len(points) // PLOTTED_STRETCHES) > 2:
        starts = np.arange(0, len(points) - length + 1, length)
        stretches = points[: starts[-1] + length, 1].reshape(-1, length)
        extremes = (starts + stretches.argmin(axis=1), starts + stretches.argmax(axis=1))
        rest = np.arange(starts[-1] + length - 1, len(points))
        points = points[np.unique(np.concatenate([[0], *extremes, rest]))]
    return [(x, y) for x, y in points.tolist()]
