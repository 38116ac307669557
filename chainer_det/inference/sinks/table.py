"""Writes a CSV table with one row for each box, in the columns of TensorFlow and Roboflow."""

import contextlib
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from chainer_det.inference.sinks.dataset import DatasetWriter, Labelled

_HEADINGS = ("filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax")
_FORMULA = re.compile(r"'*[=+\-@]")


class CSVWriter(DatasetWriter):
    """An image without objects has one row, with neither a class nor a box."""

    annotations = "annotations.csv"
    image_folder = "frames"
    copies_images = holds_shapes = False

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        with self._outputs.stage(self._folder / self.annotations) as self._file:
            yield

    def _write(self, image: Labelled) -> None:
        headings = [*_HEADINGS, *image.field_names]
        # Other programs would take an apostrophe for a part of the path.
        path = f"./{image.path}" if _FORMULA.match(image.path) else image.path
        objects = [[shape.name, *shape.xyxy, *shape.fields.values()] for shape in image.shapes]
        rows = [[path, *image.size[::-1], *row] for row in objects or [[""] * len(headings[3:])]]
        self._file.write(encode_rows([headings, *rows] if self._is_empty else rows))


def encode_rows(rows: Iterable[Sequence[object]]) -> bytes:
    """Encodes CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
        for row in rows
    )
    return text.getvalue().encode("utf-8", "backslashreplace")
