"""Writes detections as a COCO results list, with one row on each line."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from chainer_det.errors import RunError
from chainer_det.inference.result import DetectionResult, further_fields
from chainer_det.inference.sinks.base import Sink
from chainer_det.outputs import Outputs
from chainer_det.structures.boxes import Size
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
    size: Size | None = None,
) -> list[dict[str, object]]:
    """Returns the rows of one image: its tasks' columns, and any further field of its objects.

    Category ids are the annotation file's if it has one for every class, and else the labels.
    With the image's `size`, masks are written as COCO's `segmentation`.
    """
    complete = all(name in category_ids for name in label_names)
    objects, masks, results = found.instances, {}, []
    if size and (outlines := objects.fields.get("outlines")):
        patches = (outlines.patch(row, size) for row in range(len(objects)))
        masks["segmentation"] = [patch.for_coco(size) for patch in patches]
        objects = objects.without("outlines")
    further = further_fields(objects) | masks
    for i, row in enumerate(rows(tasks, found)):
        name = label_names[label := row.pop("label")]
        category = {"category_id": category_ids[name] if complete else label, "category_name": name}
        row |= {field: values[i] for field, values in further.items() if field not in row}
        results.append({"image_id": image_id, "file_name": file, **category, **row})
    return results


class DetectionsFile(Sink):
    """Each image and each frame gets the next `image_id`."""

    def __init__(self, path: Path, outputs: Outputs, category_ids: Mapping[str, int | str]) -> None:
        self._path, self._outputs, self._category_ids = path, outputs, category_ids
        self._image_id = 0

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with self._outputs.open(self._path) as file:
            self._writer = ResultsWriter(file, self._path)
            yield
            self._writer.finish()

    def add(self, result: DetectionResult) -> None:
        names, ids, size = result.label_names, self._category_ids, result.image.shape[:2]
        own = result_rows(
            self._image_id, result.source, result.tasks, result.prediction, names, ids, size
        )
        when = {"frame": result.frame, "time": result.time and round(result.time, 6)}
        self._writer.add(row | {k: v for k, v in when.items() if v is not None} for row in own)
        self._image_id += 1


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
