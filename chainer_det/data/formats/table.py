"""CSV: one row a box."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Unpack

from chainer_det.config.kinds import Count, InputPath
from chainer_det.data.annotated import AnnotatedImages, Options
from chainer_det.data.annotations import AnnotationList
from chainer_det.data.findings import Mistakes
from chainer_det.data.formats.coco import BoxFormat
from chainer_det.data.formats.finding_files import ImageFolder, require_folder
from chainer_det.data.formats.numbers import flag, image_side, is_number, number
from chainer_det.data.formats.rows import Row, Rows
from chainer_det.errors import UserError, listing, suggest
from chainer_det.runtime.progress import progress

# Each role's usual headings, best first, without case, spaces or punctuation.
_HEADINGS = {
    "image": "filename imagepath filepath imagename imagefile imgpath imgname path file image img "
    "imageid frame",
    "label": "label classname labelname categoryname class category name object species type",
    "xmin": "xmin x1 left bboxxmin bboxleft bboxx minx x0 x",
    "ymin": "ymin y1 top bboxymin bboxtop bboxy miny y0 y",
    "xmax": "xmax x2 right bboxxmax maxx",
    "ymax": "ymax y2 bottom bboxymax maxy",
    "x_center": "xcenter xcentre centerx centrex cx xc",
    "y_center": "ycenter ycentre centery centrey cy yc",
    "width": "bboxwidth boxwidth bboxw w width",
    "height": "bboxheight boxheight bboxh h height",
    "image_width": "imagewidth imgwidth imgw width",
    "image_height": "imageheight imgheight imgh height",
    "difficult": "difficult",
    "crowd": "iscrowd crowd isgroupof",
}
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_BOX_FORMS = (
    _CORNERS,
    ("xmin", "ymin", "width", "height"),
    ("x_center", "y_center", "width", "height"),
)
_HEADERLESS = ("image", *_CORNERS, "label")  # keras-retinanet's order.
_NO_VALUE = ("", "nan", "na", "n/a", "null", "none")

Columns = dict[str, int]


class CSV(AnnotatedImages):
    """A table with a row for each box. `images` is by default the table's folder.

    `columns` maps roles to headings, or to column numbers from 1, where the usual names fail.
    """

    def __init__(
        self,
        annotations: InputPath,
        images: InputPath | None = None,
        columns: Mapping[str, Count | str] | None = None,
        box_format: BoxFormat | None = None,
        normalized: bool = False,
        encoding: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        path = Path(annotations).expanduser().absolute()
        rows = Rows(path, encoding)
        header, roles = _find_columns(rows, columns or {})
        table = _Table(rows, roles, ImageFolder(require_folder(images or path.parent)), box_format)
        mistakes = Mistakes()
        for line, cells in progress(rows, "Reading"):
            # Files that were joined with `cat` repeat their header.
            if header is None or (line > header[0] and cells != header[1]):
                with mistakes.collecting():
                    table.add_row(line, cells, len(header[1] if header else roles))
        mistakes.raise_any()
        if not table.images:
            raise UserError(f"{path}: has no rows")
        notes = table.notes.finish()
        notes.normalized = normalized
        notes.sizes_guessed = box_format is None and table.form == _BOX_FORMS[1]
        super().__init__(notes, **options)


class _Table:
    def __init__(
        self, rows: Rows, roles: Columns, folder: ImageFolder, box_format: BoxFormat | None
    ) -> None:
        self.notes = AnnotationList()
        self.images: dict[str, tuple[int, tuple[int, int]]] = {}
        self.form = _box_form(roles) or _CORNERS
        self._path, self._roles, self._folder = rows.path, roles, folder
        self._has_sizes = box_format == "xywh" if box_format else "width" in self.form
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
        if all(row[role].lower() in _NO_VALUE for role in self.form):
            return  # The row marks an image without objects, as does a row of zeros.
        x, y, a, b = (self._number(row[role], where, role) for role in self.form)
        if not any((x, y, a, b)):
            return
        if "x_center" in self.form:
            x, y = x - a / 2, y - b / 2
        if not row.get("label", "object"):
            raise UserError(f"{where}: the box has no class")
        self.notes.add_box(
            image,
            (x, y, x + a, y + b) if self._has_sizes else (x, y, a, b),
            row.get("label", "object"),
            line,
            flag(row.get("difficult", ""), where, "difficult"),
            flag(row.get("crowd", ""), where, "crowd"),
        )

    def _number(self, text: str, where: str, role: str) -> float:
        if self._decimal_comma and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
            raise UserError(f"{where}: {role} is {text}, but other rows use a decimal comma")
        return number(text, where, role, self._decimal_comma)

    def _shows_decimal_commas(self, rows: Rows) -> bool:
        """Whether some coordinate has a comma that cannot separate thousands."""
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
            self.images[file] = self.notes.add_image(file, name, self._path, size), size
        index, first_size = self.images[file]
        if size != first_size and all(size) and all(first_size):
            raise UserError(f"{where}: gives {name} another size than an earlier row does")
        return index


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", re.sub(r"\((px|pixels?)\)", "", heading.casefold()))


def _box_form(roles: Iterable[str]) -> tuple[str, ...] | None:
    return next((form for form in _BOX_FORMS if set(form) <= set(roles)), None)


def _find_columns(rows: Rows, given: Mapping[str, int | str]) -> tuple[Row | None, Columns]:
    """The header, if there is one, and each role's column."""
    for role in given.keys() - _HEADINGS.keys():
        raise UserError(f"columns: {role} is not a role{suggest(role, _HEADINGS)}")
    opening = rows.opening()
    if not opening:
        raise UserError(f"{rows.path}: is empty")
    for line, cells in opening:
        roles = _match_headings(cells, given)
        form = _box_form(roles)
        if "image" in roles and form and given.keys() <= roles.keys():
            if any(roles[role] >= len(cells) for role in form):
                continue
            if all(is_number(cells[roles[role]]) for role in form):
                return None, {**{f"unused {i}": i for i in range(len(cells) - len(roles))}, **roles}
            _require_unambiguous(f"{rows.path}:{line}", cells, roles, given)
            return (line, cells), roles
    line, cells = max(opening, key=lambda row: sum(map(bool, row[1])))
    if not given and not any(cells[6:]) and len(cells) >= 6 and not is_number(cells[0]):
        first = opening[0][1]
        if all(not cell or is_number(cell) for cell in first[1:5]):
            return None, {role: at for at, role in enumerate(_HEADERLESS)}
    absent = [
        n for n in given.values() if isinstance(n, str) and _plain(n) not in map(_plain, cells)
    ]
    if absent:
        raise UserError(f"{rows.path}:{line}: no column {absent[0]!r}{suggest(absent[0], cells)}")
    raise UserError(
        f"{rows.path}:{line}: cannot find the image and box columns among {listing(cells, 12)}. "
        "Name them: `columns: {image: ..., label: ..., xmin: ..., ymin: ..., xmax: ..., ymax: ...}`"
    )


def _match_headings(cells: list[str], given: Mapping[str, int | str]) -> Columns:
    headings = [_plain(cell) for cell in cells]
    roles = {role: name - 1 for role, name in given.items() if isinstance(name, int)}
    wanted = [(role, [_plain(name)]) for role, name in given.items() if isinstance(name, str)]
    if {"x0", "y0", "x1", "y1"} <= set(headings):
        wanted += [(r, [h]) for r, h in zip(_CORNERS, ("x0", "y0", "x1", "y1")) if r not in given]
    wanted += [(role, names.split()) for role, names in _HEADINGS.items() if role not in given]
    for role, names in wanted:
        # Beside two corners, a width is the image's.
        if role in roles or (role in ("width", "height") and role not in given and "xmax" in roles):
            continue
        free = (headings.index(name) for name in names if name in headings)
        at = next((at for at in free if at not in roles.values()), None)
        if at is not None:
            roles[role] = at
    return roles


def _require_unambiguous(
    where: str, cells: list[str], roles: Columns, given: Mapping[str, int | str]
) -> None:
    headings = [_plain(cell) for cell in cells]
    for role, at in roles.items():
        if (
            at < len(cells)
            and headings.count(headings[at]) > 1
            and not isinstance(given.get(role), int)
        ):
            raise UserError(f"{where}: two columns are called {cells[at]!r}")
    others = [cell for at, cell in enumerate(cells) if cell and at not in roles.values()]
    if "label" not in roles and others:
        raise UserError(
            f"{where}: cannot tell which column holds the class. Set `columns: {{label: ...}}` to "
            f"one of {listing(others, 12)}"
        )
