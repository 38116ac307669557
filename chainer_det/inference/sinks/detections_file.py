"""Detections as a COCO results list, with one row on each line."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from chainer_det.errors import RunError
from chainer_det.structures.samples import Prediction
from chainer_det.tasks.base import Task, rows

FILENAME = "detections.json"

_OPENING, _CLOSING = b"[\n", b"\n]\n"
# Disk space held beyond the last row, so that the file can be completed on a full disk.
_RESERVE = b" " * 8192


def result_rows(
    image_id: int | str,
    file: str | None,
    tasks: Sequence[Task],
    found: Prediction,
    label_names: Sequence[str],
    category_ids: Mapping[str, int | str],
) -> list[dict[str, object]]:
    """Category ids are the annotation file's where it has them for all classes, else the labels."""
    complete = all(name in category_ids for name in label_names)
    results = []
    for row in rows(tasks, found):
        name = label_names[label := row.pop("label")]
        category = {"category_id": category_ids[name] if complete else label, "category_name": name}
        results.append({"image_id": image_id, "file_name": file, **category, **row})
    return results


class ResultsWriter:
    """Streams rows to a file. Even after a failed `add`, `finish` leaves the earlier rows valid."""

    def __init__(self, file: BinaryIO, name: Path) -> None:
        self._descriptor, self._name = file.fileno(), name
        self._end = self.n_rows = 0
        self._append(_OPENING)

    def add(self, rows: Iterable[Mapping[str, object]]) -> None:
        """Write all of `rows`, or none of them."""
        if lines := [_encode(row) for row in rows]:
            separator = b",\n" if self.n_rows else b""
            self._append(separator + b",\n".join(lines))
            self.n_rows += len(lines)

    def finish(self) -> None:
        os.ftruncate(self._descriptor, self._end + len(_CLOSING))
        os.pwrite(self._descriptor, _CLOSING, self._end)

    def _append(self, content: bytes) -> None:
        # Unbuffered, because a buffer would try a failed write again when the file is closed.
        padded, done = content + _RESERVE, 0
        try:
            while done < len(padded):
                done += os.pwrite(self._descriptor, padded[done:], self._end + done)
        except OSError as error:
            raise RunError(f"cannot write {self._name}: {error.strerror}") from error
        self._end += len(content)


def _encode(row: Mapping[str, object]) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode("utf-8", "backslashreplace")
