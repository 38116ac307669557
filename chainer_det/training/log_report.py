"""The run's log."""

import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chainer

from chainer_det.files import write_text
from chainer_det.training.step import scalars_in
from chainer_det.training.step_size import step_size_name
from chainer_det.training.stopping import is_last
from chainer_det.training.triggers import Trigger, as_trigger

LogEntry = dict[str, Any]


class LogReport(chainer.training.extensions.LogReport):
    """Writes a JSON list with an entry for each firing, each evaluation and the last iteration.

    The train chain's values (`main/...`) are means since the trigger last fired. All others,
    scores and `lr` among them, are as last reported. `keys` limits what is logged.
    """

    priority = chainer.training.PRIORITY_READER + 10  # Before the extensions that read the log.

    def __init__(
        self,
        keys: Sequence[str] | None = None,
        trigger: Trigger = (1, "epoch"),
        filename: str = "log",
    ) -> None:
        self._keys, self._trigger, self.filename = keys, as_trigger(trigger), filename
        self._entries: list[LogEntry] = []
        self._lines: list[str] = []  # The entries as JSON, each encoded once.
        self._sums: dict[str, list[float]] = {}
        self._latest: dict[str, float] = {}
        # What the run logged only because it ended. A snapshot leaves it out, so that a run that
        # is extended logs just what an unbroken one would.
        self._closing: LogEntry | None = None
        self._speed_since = (0, 0.0, 0.0)

    @property
    def log(self) -> list[LogEntry]:
        if self._closing is None:
            return self._entries
        now = self._closing["iteration"]
        return [*(entry for entry in self._entries if entry["iteration"] != now), self._closing]

    def initialize(self, trainer: Any) -> None:
        self._speed_since = _speed_counters(trainer)

    def __call__(self, trainer: Any) -> None:
        values = scalars_in(trainer.observation)
        scores, closing_scores = {}, {}
        for key, value in values.items():
            if self._keys is not None and key not in self._keys:
                continue
            if key.startswith("main/"):
                total = self._sums.setdefault(key, [0.0, 0])
                total[:] = total[0] + value, total[1] + 1
            elif key.split("/")[0] in trainer.stop_trigger.unscheduled:
                closing_scores[key] = value
            elif "/main/" in key:
                scores[key] = value
            else:
                self._latest[key] = value
        fired = not trainer.is_before_training and self._trigger(trainer)
        if not (fired or scores or is_last(trainer)):
            return
        entry = self._entry(trainer, scores)
        if fired or scores:
            self._entries.append(entry)
            self._lines.append(_encode(entry))
        if fired:
            self._sums, self._latest = {}, {}
        lines = self._lines
        if is_last(trainer):
            self._closing = entry | closing_scores
            lines = [*lines[: len(self.log) - 1], _encode(self._closing)]
        write_text(
            Path(trainer.out, self.filename), "[\n" + ",\n".join(lines) + "\n]\n", sync=False
        )

    def start_from(self, entries: list[LogEntry]) -> None:
        self._entries, self._lines = entries, list(map(_encode, entries))

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        state = serializer("state", json.dumps([self._entries, self._sums, self._latest]))
        if isinstance(serializer, chainer.Deserializer):
            entries, self._sums, self._latest = json.loads(state)
            self.start_from(entries)
        if hasattr(self._trigger, "serialize"):
            self._trigger.serialize(serializer["trigger"])

    def _entry(self, trainer: Any, scores: dict[str, float]) -> LogEntry:
        updater = trainer.updater
        entry = {"iteration": updater.iteration, "epoch": updater.epoch}
        optimizer = updater.get_optimizer("main")
        if name := step_size_name(optimizer):
            entry["lr"] = getattr(optimizer, name)
        entry |= {key: total / count for key, (total, count) in self._sums.items()}
        entry |= self._latest | scores | {"elapsed_time": trainer.elapsed_time}
        before, self._speed_since = self._speed_since, _speed_counters(trainer)
        n_images, busy, waited = (now - then for now, then in zip(self._speed_since, before))
        if n_images:
            entry |= {"time/images_per_sec": n_images / busy, "time/data_wait": waited / busy}
        return entry


def find_log(trainer: Any) -> LogReport:
    extensions = (entry.extension for entry in trainer._extensions.values())
    return next(extension for extension in extensions if isinstance(extension, LogReport))


def _speed_counters(trainer: Any) -> tuple[int, float, float]:
    """Images trained on, seconds spent in updates, and seconds of those spent waiting for data."""
    updater, loader = trainer.updater, trainer.updater.get_iterator("main")
    busy = getattr(updater, "seconds_busy", time.perf_counter())
    return loader.order.position(loader.iteration), busy, loader.seconds_waited


def _encode(entry: LogEntry) -> str:
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in entry.items()
    }
    return json.dumps(finite, ensure_ascii=False)
