"""Detections as a COCO results list, with one row on each line."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from chainer_det.errors import RunError
from chainer_det.structures.boxes import to_xywh
from chainer_det.structures.instances import Instances

FILENAME = "detections.json"

_OPENING, _CLOSING = b"[\n", b"\n]\n"
# Disk space held beyond the last row, so that the file can be completed on a full disk.
_RESERVE = b" " * 8192


def result_rows(
    image_id: int | str,
    file: str | None,
    detections: Instances,
    label_names: Sequence[str],
    category_ids: Mapping[str, int | str],
) -> list[dict[str, object]]:
    """Category ids are the annotation file's where it has them for all classes, else the labels."""
    bbox, label, score = detections.bbox, detections.label, detections.score
    complete = all(name in category_ids for name in label_names)
    return [
        {
            "image_id": image_id,
            "file_name": file,
            "category_id": category_ids[label_names[number]] if complete else number,
            "category_name": label_names[number],
            "bbox": [round(value, 3) for value in box],
            "score": round(confidence, 6),
        }
        for box, number, confidence in zip(to_xywh(bbox).tolist(), label.tolist(), score.tolist())
    ]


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
