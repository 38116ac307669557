"""CSV: one row a box, with the columns of TensorFlow's and Roboflow's tables."""

import contextlib
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from chainer_det.inference.sinks.base import DatasetWriter, Labelled

_HEADINGS = ("filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax")
_FORMULA = re.compile(r"'*[=+\-@]")


class CSVWriter(DatasetWriter):
    """An image without objects has one row, with neither a class nor a box."""

    annotations = "annotations.csv"
    image_folder = "frames"
    copies_images = False

    @contextlib.contextmanager
    def _opened(self) -> Iterator[None]:
        with self._outputs.stage(self._folder / self.annotations) as self._file:
            self._write_rows([_HEADINGS])
            yield

    def _write(self, image: Labelled) -> None:
        # A spreadsheet would run a cell that starts like a formula.
        path = f"./{image.path}" if _FORMULA.match(image.path) else image.path
        boxes = [[f"'{b.name}" if _FORMULA.match(b.name) else b.name, *b.xyxy] for b in image.boxes]
        self._write_rows([path, *image.size[::-1], *box] for box in boxes or [[""] * 5])

    def _write_rows(self, rows: Iterable[Sequence[object]]) -> None:
        text = io.StringIO()
        csv.writer(text).writerows(rows)
        self._file.write(text.getvalue().encode())
