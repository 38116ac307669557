"""Writes the CSV files of `loss_scale: adaptive`."""

import csv
import io
import zlib
from collections.abc import Iterable
from pathlib import Path

import chainer
from chainer.training import Trainer

from chainer_det.errors import RunError
from chainer_det.files import atomic_write
from chainer_det.training.growing_files import GrowingText
from chainer_det.training.update.adaptive_scaling import COLUMNS, AdaptiveScaling, Row

PROFILE = "profile.csv"


class ScaleRecords(chainer.training.Extension):
    """Appends each iteration's rows. Snapshots hold them, so a resume restores the files."""

    output_templates = (*COLUMNS, PROFILE)

    def __init__(self, scaling: AdaptiveScaling) -> None:
        self._scaling = scaling
        self._tables = {
            name: GrowingText(f"{header}\n".encode()) for name, header in COLUMNS.items()
        }

    def initialize(self, trainer: Trainer) -> None:
        if trainer.stop_trigger(trainer):
            return
        for name, table in self._tables.items():
            with atomic_write(Path(trainer.out, name), sync=False) as file:
                file.write(zlib.decompress(table.compressed().data))
        self._write_profile(trainer)

    def __call__(self, trainer: Trainer) -> None:
        if not self._scaling.rows:
            return
        for name, rows in self._scaling.rows.items():
            path, content = Path(trainer.out, name), _encode(rows)
            self._tables[name].append(content)
            try:
                with open(path, "ab") as file:
                    file.write(content)
            except OSError as error:
                raise RunError(f"cannot write {path}: {error.strerror}") from error
        self._scaling.rows.clear()
        self._write_profile(trainer)

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        for name, table in self._tables.items():
            if isinstance(serializer, chainer.Serializer):
                serializer(name, table.compressed())
            else:
                self._tables[name] = GrowingText(zlib.decompress(serializer(name, None)))
        for event, seconds in self._scaling.seconds.items():
            self._scaling.seconds[event] = serializer(event, seconds)

    def _write_profile(self, trainer: Trainer) -> None:
        with atomic_write(Path(trainer.out, PROFILE), sync=False) as file:
            file.write(_encode([("event_name", "time_elapsed"), *self._scaling.seconds.items()]))


def _encode(rows: Iterable[Row]) -> bytes:
    """Encode CSV. A layer's path starts with a slash, so no spreadsheet takes it for a formula."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode("utf-8", "backslashreplace")
