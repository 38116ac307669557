"""Reads the rows of a delimited text file, as spreadsheets and scripts write them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from chainer_det.errors import UserError
from chainer_det.files import read_text

MAX_MEGABYTES = 4000
N_OPENING_ROWS = 30  # A header, and any title above it, lies within these.

Row = tuple[int, list[str]]

_DELIMITERS = ",;\t|"


class Rows:
    """Yields each row that is not blank: its line number and its stripped cells."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self._text = read_text(path, MAX_MEGABYTES, encoding)
        if announced := re.match(r'"?sep=(.)"?\n', self._text, re.IGNORECASE):  # Excel's hint.
            self.delimiter, self._text = announced[1], self._text[announced.end() - 1 :]
        else:
            self.delimiter = max(_DELIMITERS, key=self._evenness)

    def __iter__(self) -> Iterator[Row]:
        return self._split(self.delimiter, self._text, strict=True)

    def below(self, header: Row | None) -> Iterator[Row]:
        """Yields the rows of data. Files that were joined with `cat` repeat their header."""
        first, headings = header or (0, [])
        return ((line, cells) for line, cells in self if line > first and cells != headings)

    def opening(self) -> list[Row]:
        return list(itertools.islice(self, N_OPENING_ROWS))

    def _split(self, delimiter: str, text: str, strict: bool) -> Iterator[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                # A quote that is never closed would swallow the rows after it.
                if strict and any(cell.count(delimiter) > 3 and "\n" in cell for cell in cells):
                    raise csv.Error("a quote is not closed")
                cells = [cell.strip() for cell in cells]
                if any(cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise UserError(f"{self.path}:{line}: not valid CSV: {error}") from error

    def _evenness(self, delimiter: str) -> tuple[int, bool, int]:
        """Rank a delimiter by how many rows it splits into the same number of cells.

        A comma loses a tie, since decimal commas can split rows evenly too.
        """
        rows = itertools.islice(self._split(delimiter, self._text[:100_000], False), 200)
        lengths = [len(cells) for _, cells in rows if len(cells) > 1]
        usual = max(sorted(set(lengths)), key=lengths.count, default=0)
        return lengths.count(usual) * (usual >= 5), delimiter != "," and usual >= 5, usual
