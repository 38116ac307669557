"""Reads a CSV file that has one row for each box."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from chainer_det.config.kinds import Count, InputPath
from chainer_det.data.annotated import AnnotatedImages, Options
from chainer_det.data.annotations import AnnotationList
from chainer_det.data.formats.coco import BoxFormat
from chainer_det.data.formats.parsing.finding_files import ImageFolder, require_folder
from chainer_det.data.formats.parsing.geometry import (
    ANGLE_IGNORED,
    ROTATED,
    SCORED,
    XYXY,
    around_points,
    around_rotated,
)
from chainer_det.data.formats.parsing.numbers import (
    NO_VALUE,
    flag,
    image_side,
    number,
    number_list,
    optional_number,
)
from chainer_det.data.formats.parsing.rows import Rows
from chainer_det.data.formats.table_columns import (
    CORNERS,
    SIZES,
    Columns,
    box_form,
    columns_setting,
    find_columns,
    point_columns,
)
from chainer_det.data.names import Placeholders
from chainer_det.data.validation.problems import ErrorList, advising_encoding, setting
from chainer_det.errors import UserError
from chainer_det.runtime.progress import progress

# The apostrophe that keeps a spreadsheet from running a cell as a formula.
_TEXT_MARK = re.compile(r"^'(?='*[=+\-@])")


class CSV(AnnotatedImages):
    """A table with a row for each box. `images` is by default the table's folder.

    `columns` maps roles to headings, or to column numbers from 1, where the usual names fail.
    `keep_apostrophes` reads a class `'=x` as it stands, and not as a spreadsheet would.
    """

    def __init__(
        self,
        annotations: InputPath,
        images: InputPath | None = None,
        columns: Mapping[str, Count | str] | None = None,
        box_format: BoxFormat | None = None,
        normalized: bool = False,
        encoding: str | None = None,
        keep_apostrophes: bool = False,
        placeholders: Placeholders = "drop",
        **options: Unpack[Options],
    ) -> None:
        path = Path(annotations).expanduser().absolute()
        with advising_encoding():
            rows = Rows(path, encoding)
        header, roles = find_columns(rows, columns or {})
        folder = ImageFolder(require_folder(images or path.parent))
        table = _Table(rows, header[1] if header else [], roles, folder, box_format, normalized)
        errors = ErrorList()
        for line, cells in progress(rows.below(header), "Reading"):
            with errors.collecting():
                table.add_row(line, cells, len(header[1] if header else roles))
        errors.raise_any()
        if not table.images:
            raise UserError(f"{path}: has no rows")
        found = replace(
            table.gathered.finish(),
            normalized=normalized,
            sizes_guessed=table.sizes_guessed,
            corners_written=not table.has_sizes,
            other_readings=_other_readings(table.form, roles, columns or {}),
        )
        if not keep_apostrophes:
            found.label_names = [_TEXT_MARK.sub("", name) for name in found.label_names]
        if placeholders == "drop":
            found = found.without_placeholders()
        super().__init__(found, **options)


def labelled_names(path: Path, encoding: str | None, columns: Mapping[str, int | str]) -> list[str]:
    """Returns the images' names."""
    rows = Rows(path, encoding)
    header, roles = find_columns(rows, columns, strict=False)
    rows_of_data = (cells for _, cells in rows.below(header))
    return list({name: None for row in rows_of_data for name in row[roles["image"] :][:1] if name})


def _other_readings(
    form: tuple[str, ...], roles: Columns, given: Mapping[str, int | str]
) -> dict[str, str]:
    readings = {"sizes": setting("box_format", "xywh"), "shares": setting("normalized", "true")}
    if form == SIZES and "xmin" not in given:
        centre = columns_setting(given, x_center=roles["xmin"] + 1, y_center=roles["ymin"] + 1)
        readings["centre"] = f"{readings['shares']} {centre}"
    return readings


class _Table:
    def __init__(
        self,
        rows: Rows,
        headings: list[str],
        roles: Columns,
        folder: ImageFolder,
        box_format: BoxFormat | None,
        normalized: bool,
    ) -> None:
        self.gathered = AnnotationList()
        self.images: dict[str, tuple[int, tuple[int, int]]] = {}
        self.form = box_form(roles) or CORNERS
        self._path, self._roles, self._folder = rows.path, roles, folder
        self._normalized = normalized
        self._points = point_columns(headings, roles)
        if self.form == ("bbox",) and headings and not box_format:
            heading = headings[roles["bbox"]].lower()
            box_format = "xyxy" if "xyxy" in heading else "xywh" if "xywh" in heading else None
        self.sizes_guessed = box_format is None and self.form in (SIZES, ("bbox",))
        self.has_sizes = box_format == "xywh" if box_format else self.form != CORNERS
        self._files: dict[str, str] = {}
        self._decimal_comma = rows.delimiter == ";" and self._shows_decimal_commas(rows)

    def add_row(self, line: int, cells: list[str], n_columns: int) -> None:
        where = f"{self._path}:{line}"
        if any(cells[n_columns:]):
            raise UserError(
                f"{where}: has {len(cells)} values instead of {n_columns}; "
                "a value that holds the separator, such as a decimal comma, needs quotes"
            )
        row = {role: cells[at] if at < len(cells) else "" for role, at in self._roles.items()}
        if not row["image"]:
            raise UserError(f"{where}: names no image")
        if len(cells) == 1 < n_columns and not self._folder.find(row["image"]):
            raise UserError(f"{where}: {row['image']!r} is neither a row nor the name of an image")
        image = self._image(row, where)
        corners = self._corners(row, cells, where)
        if corners is None:
            if row.get("label", "").lower() not in NO_VALUE:
                self.gathered.problems.add("rows with a class and no box left out", [where])
            return
        if not row.get("label", "object"):
            raise UserError(f"{where}: the box has no class")
        if 0 < optional_number(row.get("score")) < 1:
            self.gathered.problems.add(SCORED, [where])
        self.gathered.add_box(
            image,
            self._rotate(corners, row, where),
            row.get("label", "object"),
            line,
            flag(row.get("difficult", ""), where, "difficult"),
            flag(row.get("crowd", ""), where, "crowd"),
        )

    def _corners(self, row: dict[str, str], cells: list[str], where: str) -> XYXY | None:
        """Returns None for a row of blanks or zeros, which marks an image without objects."""
        if all(row[role].lower() in NO_VALUE for role in self.form):
            return None
        if self._points:
            texts = [cells[at] if at < len(cells) else "" for at in self._points]
            while len(texts) > 4 and not any(texts[-2:]):  # A polygon with fewer corners.
                del texts[-2:]
            values = [self._number(text, where, "a corner") for text in texts]
            return around_points(values) if any(values) else None
        if self.form == ("bbox",):
            values = number_list(row["bbox"], where, "a coordinate of the box")
            if len(values) not in (0, 4):
                raise UserError(f"{where}: the box must be 4 numbers, got {row['bbox'][:60]!r}")
        else:
            values = [self._number(row[role], where, role) for role in self.form]
        if not any(values):
            return None
        x, y, a, b = values
        if "x_center" in self.form:
            x, y = x - a / 2, y - b / 2
        return (x, y, x + a, y + b) if self.has_sizes else (x, y, a, b)

    def _rotate(self, corners: XYXY, row: dict[str, str], where: str) -> XYXY:
        degrees, radians = (
            0 if row.get(role, "").lower() in NO_VALUE else self._number(row[role], where, role)
            for role in ("degrees", "radians")
        )
        if not (degrees or radians):
            if optional_number(row.get("angle")) and not self._points:
                degrees_at, radians_at = (
                    setting(f"columns.{unit}", self._roles["angle"] + 1)
                    for unit in ("degrees", "radians")
                )
                mend = f"set {degrees_at} or {radians_at} if it turns them about the centre"
                self.gathered.problems.add(f"{ANGLE_IGNORED}; {mend}", [where])
            return corners
        if self._normalized:
            raise UserError(f"{where}: a rotated box needs coordinates in pixels")
        self.gathered.problems.add(ROTATED, [where])
        return around_rotated(corners, radians or math.radians(degrees))

    def _number(self, text: str, where: str, role: str) -> float:
        if self._decimal_comma and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
            raise UserError(f"{where}: {role} is {text}, but other rows use a decimal comma")
        return number(text, where, role, self._decimal_comma)

    def _shows_decimal_commas(self, rows: Rows) -> bool:
        """Returns whether some coordinate has a comma that cannot separate thousands."""
        places = [self._roles[role] for role in self.form]
        values = (cells[at] for _, cells in rows for at in places if at < len(cells))
        return any(re.fullmatch(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))", value) for value in values)

    def _image(self, row: dict[str, str], where: str) -> int:
        name = row["image"]
        if name not in self._files:
            self._files[name] = self._folder.resolve(name)
        file = self._files[name]
        size = (
            image_side(row.get("image_height", ""), where, "the image's height"),
            image_side(row.get("image_width", ""), where, "the image's width"),
        )
        if file not in self.images:
            self.images[file] = self.gathered.add_image(file, name, self._path, size), size
        index, first_size = self.images[file]
        if size != first_size and all(size) and all(first_size):
            raise UserError(f"{where}: gives {name} another size than an earlier row does")
        return index
