"""Writes the run's log."""

import contextlib
import json
import math
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chainer
from chainer.training import Trainer

from chainer_det.errors import RunError
from chainer_det.files import atomic_write
from chainer_det.runs.file_names import literal
from chainer_det.training.access import HasState, extensions_of
from chainer_det.training.growing_files import GrowingText, Throttle
from chainer_det.training.timing.stopping import is_last
from chainer_det.training.timing.triggers import Trigger, as_trigger
from chainer_det.training.update.optimizer_names import step_size_name
from chainer_det.training.update.step import scalars_in
from chainer_det.training.update.updater import StandardUpdater

LogEntry = dict[str, Any]

# The whole file is replaced each time, to keep it valid JSON. So a long log is written less often.
ALWAYS_WRITTEN_ENTRIES = 500
WRITING_SHARE = 0.002


class LogReport(chainer.training.extensions.LogReport):
    """Writes a JSON list with an entry for each firing, each evaluation and the last iteration.

    The train chain's values (`main/...`) are means since the trigger last fired. All others,
    scores and `lr` among them, are as last reported. `keys` limits what is logged.
    """

    priority = chainer.training.PRIORITY_READER + 10  # It runs before the log's readers.

    def __init__(
        self,
        keys: Sequence[str] | None = None,
        trigger: Trigger = (1, "epoch"),
        filename: str = "log",
    ) -> None:
        self._keys, self._trigger, self.filename = keys, as_trigger(trigger), filename
        self._entries: list[LogEntry] = []
        self.output_templates = [literal(filename)]
        # Each entry is encoded once for the file, and compressed once for snapshots.
        self._lines: list[bytes] = []
        self._saved = GrowingText()
        self._path: Path | None = None  # This is set while the file lacks entries.
        self._throttle = Throttle(WRITING_SHARE)
        self._sums: dict[str, list[float]] = {}
        self._latest: dict[str, float] = {}
        # This entry was logged only because the run ended. A snapshot leaves it out, so that an
        # extended run logs just what an unbroken one would.
        self._closing: LogEntry | None = None
        self._speed_since = (0, 0.0, 0.0)

    @property
    def log(self) -> list[LogEntry]:
        if self._closing is None:
            return self._entries
        now = self._closing["iteration"]
        return [*(entry for entry in self._entries if entry["iteration"] != now), self._closing]

    def initialize(self, trainer: Trainer) -> None:
        self._speed_since = _speed_counters(trainer)
        if self._entries and not trainer.stop_trigger(trainer):
            self._path = Path(trainer.out, self.filename)
            self._write()

    def __call__(self, trainer: Trainer) -> None:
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
        ends = is_last(trainer)
        if fired or scores or ends:
            entry = self._entry(trainer, scores)
            if fired or scores:
                self._append(entry)
            if fired:
                self._sums, self._latest = {}, {}
            if ends:
                self._closing = entry | closing_scores
            self._path = Path(trainer.out, self.filename)
        is_short = len(self._entries) <= ALWAYS_WRITTEN_ENTRIES
        if is_short or self._throttle.is_due() or trainer.stop_trigger(trainer):
            self._write()

    def finalize(self) -> None:
        # Entries are left only after an error, which a second one must not hide.
        with contextlib.suppress(RunError):
            self._write()

    def _append(self, entry: LogEntry) -> None:
        self._entries.append(entry)
        self._lines.append(_encode(entry))
        self._saved.append(json.dumps(entry).encode() + b"\n")

    def _write(self) -> None:
        if self._path is None:
            return
        lines = self._lines
        if self._closing is not None:
            lines = [*lines[: len(self.log) - 1], _encode(self._closing)]
        with self._throttle.working(), atomic_write(self._path, sync=False) as file:
            file.writelines([b"[\n", b",\n".join(lines), b"\n]\n"])
        self._path = None

    def start_from(self, entries: list[LogEntry]) -> None:
        self._entries, self._lines = [], []
        self._saved = GrowingText()
        for entry in entries:
            self._append(entry)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        state = serializer("state", json.dumps([self._sums, self._latest]))
        if isinstance(serializer, chainer.Deserializer):
            *_, self._sums, self._latest = json.loads(state)
            compressed = serializer("entries", None)
            lines = [] if compressed is None else zlib.decompress(compressed).splitlines()
            self.start_from(list(map(json.loads, lines)))
        else:
            serializer("entries", self._saved.compressed())
        if isinstance(self._trigger, HasState):
            self._trigger.serialize(serializer["trigger"])

    def _entry(self, trainer: Trainer, scores: dict[str, float]) -> LogEntry:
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


def find_log(trainer: Trainer) -> LogReport:
    return extensions_of(trainer, LogReport)[0]


def _speed_counters(trainer: Trainer) -> tuple[int, float, float]:
    """Return the images trained on, the seconds in updates, and the seconds waited for data."""
    updater, loader = trainer.updater, trainer.updater.get_iterator("main")
    busy = updater.seconds_busy if isinstance(updater, StandardUpdater) else time.perf_counter()
    return loader.order.position(loader.iteration), busy, loader.seconds_waited


def _encode(entry: LogEntry) -> bytes:
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in entry.items()
    }
    return json.dumps(finite, ensure_ascii=False).encode("utf-8", "backslashreplace")
