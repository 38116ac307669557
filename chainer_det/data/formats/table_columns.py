"""Works out which column of a table holds what."""

import re
from collections.abc import Iterable, Mapping

from chainer_det.config.yaml_text import dump_inline
from chainer_det.data.formats.parsing.numbers import (
    CROWD_NAMES,
    DIFFICULT_NAMES,
    is_number,
    plain_name,
)
from chainer_det.data.formats.parsing.rows import Row, Rows
from chainer_det.data.validation.problems import setting
from chainer_det.errors import UserError, listing, suggest

# Each role's usual headings, best first, without case, spaces or punctuation.
_HEADINGS = {
    "image": "filename imagepath filepath imagename imagefile imgpath imgname path file image img "
    "imageid frame",
    "label": "label classname labelname categoryname class category name object species type "
    "classid categoryid labelid",
    "xmin": "xmin x1 left bboxxmin bboxleft bboxx minx x0 x",
    "ymin": "ymin y1 top bboxymin bboxtop bboxy miny y0 y",
    "xmax": "xmax x2 right bboxxmax maxx",
    "ymax": "ymax y2 bottom bboxymax maxy",
    "x_center": "xcenter xcentre centerx centrex cx xc",
    "y_center": "ycenter ycentre centery centrey cy yc",
    "bbox": "bbox box boundingbox bboxes boxes bboxxywh bboxxyxy xywh xyxy",
    "width": "bboxwidth boxwidth bboxw w width",
    "height": "bboxheight boxheight bboxh h height",
    "image_width": "imagewidth imgwidth imgw width",
    "image_height": "imageheight imgheight imgh height",
    "difficult": " ".join(DIFFICULT_NAMES),
    "crowd": " ".join(CROWD_NAMES),
    "degrees": "angledeg angledegrees rotationdeg rotationdegrees",
    "radians": "anglerad angleradians rotationrad rotationradians",
    # These two are only reported.
    "angle": "angle rotation theta rot bboxangle bboxrotation",
    "score": "confidence score conf probability",
}
_NEVER_THE_CLASS = ("source", "split", "fold", "id", "index", "unnamed0", "area")
CORNERS = ("xmin", "ymin", "xmax", "ymax")
SIZES = ("xmin", "ymin", "width", "height")
_BOX_FORMS = (CORNERS, SIZES, ("x_center", "y_center", "width", "height"), ("bbox",))
_HEADERLESS = ("image", *CORNERS, "label")  # keras-retinanet's order.

Columns = dict[str, int]


def point_columns(cells: list[str], roles: Columns) -> list[int]:
    """Returns the columns x1, y1, x2, y2, x3, y3 and so on, if the table holds polygons."""
    headings = [plain_name(cell) for cell in cells]
    points = sorted(int(name[1:]) for name in headings if re.fullmatch(r"x\d{1,4}", name))
    names = [f"{axis}{point}" for point in points for axis in "xy"]
    if len(points) < 3 or not set(names) <= set(headings):
        return []
    columns = [headings.index(name) for name in names]
    return columns if [roles.get(role) for role in CORNERS] == columns[:4] else []


def box_form(roles: Iterable[str]) -> tuple[str, ...] | None:
    return next((form for form in _BOX_FORMS if set(form) <= set(roles)), None)


def columns_setting(given: Mapping[str, int | str], **more: int | str) -> str:
    return setting("columns", dump_inline({**given, **more}))


def find_columns(
    rows: Rows, given: Mapping[str, int | str], strict: bool = True
) -> tuple[Row | None, Columns]:
    """Returns the header, if there is one, and each role's column.

    Unless `strict`, it is enough that the image and the box are found.
    """
    for role in given.keys() - _HEADINGS.keys():
        raise UserError(f"columns: {role} is not a role{suggest(role, _HEADINGS)}")
    opening = rows.opening()
    if not opening:
        raise UserError(f"{rows.path}: is empty")
    for line, cells in opening:
        roles = _match_headings(cells, given)
        form = box_form(roles)
        if "image" in roles and form and given.keys() <= roles.keys():
            if any(roles[role] >= len(cells) for role in form):
                continue
            if all(re.match(r"[\[(]", cells[roles[r]]) or is_number(cells[roles[r]]) for r in form):
                return None, {**{f"unused {i}": i for i in range(len(cells) - len(roles))}, **roles}
            if strict:
                _require_unambiguous(f"{rows.path}:{line}", cells, roles, given)
            return (line, cells), roles
    line, cells = max(opening, key=lambda row: sum(map(bool, row[1])))
    if not given and not any(cells[6:]) and len(cells) >= 6 and not is_number(cells[0]):
        first = opening[0][1]
        if all(not cell or is_number(cell) for cell in first[1:5]):
            return None, {role: at for at, role in enumerate(_HEADERLESS)}
    absent = [
        n
        for n in given.values()
        if isinstance(n, str) and plain_name(n) not in map(plain_name, cells)
    ]
    if absent:
        raise UserError(f"{rows.path}:{line}: no column {absent[0]!r}{suggest(absent[0], cells)}")
    raise UserError(
        f"{rows.path}:{line}: cannot find the image and box columns among {listing(cells, 12)}. "
        "Put each one's heading or number in place of HEADING in "
        + columns_setting(dict.fromkeys(("image", "label", *CORNERS), "HEADING"))
        + "\nA box may also have `width` and `height`, `x_center` and `y_center`, or one `bbox`."
    )


def _match_headings(cells: list[str], given: Mapping[str, int | str]) -> Columns:
    headings = [plain_name(cell) for cell in cells]
    roles = {role: name - 1 for role, name in given.items() if isinstance(name, int)}
    wanted = [(role, [plain_name(name)]) for role, name in given.items() if isinstance(name, str)]
    if {"x0", "y0", "x1", "y1"} <= set(headings):
        wanted += [(r, [h]) for r, h in zip(CORNERS, ("x0", "y0", "x1", "y1")) if r not in given]
    wanted += [(role, names.split()) for role, names in _HEADINGS.items() if role not in given]
    for role, names in wanted:
        # Beside two corners or a whole box, a width is the image's.
        has_extent = "xmax" in roles or (
            "bbox" in roles and not {"xmin", "x_center"} & roles.keys()
        )
        if role in roles or (role in ("width", "height") and role not in given and has_extent):
            continue
        free = (headings.index(name) for name in names if name in headings)
        at = next((at for at in free if at not in roles.values()), None)
        if at is not None:
            roles[role] = at
    if "bbox" in given:
        return {
            r: at for r, at in roles.items() if r == "bbox" or not any(r in f for f in _BOX_FORMS)
        }
    return roles


def _require_unambiguous(
    where: str, cells: list[str], roles: Columns, given: Mapping[str, int | str]
) -> None:
    headings = [plain_name(cell) for cell in cells]
    for role, at in roles.items():
        if (
            at < len(cells)
            and role not in ("angle", "score")
            and headings.count(headings[at]) > 1
            and not isinstance(given.get(role), int)
        ):
            places = [n for n, heading in enumerate(headings, 1) if heading == headings[at]]
            choices = (f"  {columns_setting(given, **{role: n})}" for n in places)
            problem = f"{where}: two columns are called {cells[at]!r}. Choose one by its number:"
            raise UserError("\n".join([problem, *choices]))
    used = {*roles.values(), *point_columns(cells, roles)}
    others = [
        cell
        for at, cell in enumerate(cells)
        if cell and at not in used and headings[at] not in _NEVER_THE_CLASS
    ]
    if "label" not in roles and others:
        choices = (f"  {columns_setting(given, label=cell)}" for cell in others[:12])
        problem = f"{where}: cannot tell which column holds the class. Choose one of these:"
        raise UserError("\n".join([problem, *choices]))
