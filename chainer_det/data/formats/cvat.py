"""CVAT for images: one XML file for all images."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Unpack

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options
from chainer_det.data.annotations import AnnotationList
from chainer_det.data.formats.parsing.finding_files import ImageFolder, child, require_folder
from chainer_det.data.formats.parsing.geometry import ROTATED, around_centre, around_rotated
from chainer_det.data.formats.parsing.numbers import image_side, number
from chainer_det.data.formats.parsing.shapes import Shape, add_shapes
from chainer_det.data.formats.parsing.xml_tree import Element, read_xml
from chainer_det.data.names import Placeholders
from chainer_det.data.validation.problems import ErrorList, Problems, advising_encoding
from chainer_det.errors import UserError, suggest
from chainer_det.runtime.progress import progress

MAX_MEGABYTES = 500


class CVAT(AnnotatedImages):
    """The XML file of "CVAT for images". Boxes, polygons, ellipses and masks become boxes.

    `images` is by default the folder `images` beside it, or else its own. `subset` chooses one
    subset of a project.
    """

    def __init__(
        self,
        annotations: InputPath,
        images: InputPath | None = None,
        subset: str | None = None,
        encoding: str | None = None,
        placeholders: Placeholders = "drop",
        **options: Unpack[Options],
    ) -> None:
        path = Path(annotations).expanduser().absolute()
        with advising_encoding():
            elements = _image_elements(path, read_xml(path, encoding, MAX_MEGABYTES), subset)
        folder = ImageFolder(require_folder(images or child(path.parent, "images") or path.parent))
        gathered, errors = AnnotationList(), ErrorList()
        described: dict[str, int] = {}
        for element in progress(elements, "Reading"):
            with errors.collecting():
                where, name = f"{path}:{element.line}", element.get("name")
                if not name:
                    raise UserError(f"{where}: the <image> has no name")
                # A project keeps each subset's images in a folder of its name.
                id = "/".join(filter(None, [element.get("subset"), name]))
                file = folder.find(id) or folder.resolve(name)
                if file in described:
                    raise UserError(f"{where}: describes {file}, as line {described[file]} does")
                described[file] = element.line
                height, width = (image_side(element.get(k), where, k) for k in ("height", "width"))
                image = gathered.add_image(file, id, path, (height, width))
                add_shapes(gathered, image, _shapes(element, path, gathered.problems))
        errors.raise_any()
        table = gathered.finish()
        table = table.without_placeholders() if placeholders == "drop" else table
        super().__init__(table, **options)


def labelled_names(path: Path, encoding: str | None, subset: str | None) -> list[str]:
    """Returns the images' names, each behind its subset's folder."""
    elements = _image_elements(path, read_xml(path, encoding, MAX_MEGABYTES), subset)
    return ["/".join(filter(None, [e.get("subset"), e.get("name")])) for e in elements]


def _image_elements(path: Path, tree: Element, subset: str | None) -> list[Element]:
    if tree.tag != "annotations":
        raise UserError(f"{path}:{tree.line}: starts with <{tree.tag}>, not CVAT's <annotations>")
    if track := tree.first("track"):
        raise UserError(
            f'{path}:{track.line}: has tracks, so it is "CVAT for video". Export the task as '
            '"CVAT for images", with its images, which gives every frame its own boxes.'
        )
    elements = tree.all("image")
    if not elements:
        raise UserError(f"{path}: has no <image>")
    chosen = [element for element in elements if subset in (None, element.get("subset"))]
    if not chosen:
        known = filter(None, (element.get("subset") for element in elements))
        raise UserError(f"{path}: has no subset {subset!r}{suggest(subset, known)}")
    return chosen


def _shapes(image: Element, path: Path, problems: Problems) -> Iterator[Shape]:
    for element in image.children:
        where = f"{path}:{element.line}"
        if element.tag not in ("box", "polygon", "ellipse", "mask"):
            problems.add(f"shapes of the type {element.tag} left out", [where])
        elif element.get("outside") != "1":  # A track's object that has left the picture.
            attributes = {entry.get("name"): entry.text for entry in element.all("attribute")}
            is_grouped = element.tag in ("polygon", "mask") and element.get("group_id") != "0"
            group = (element.get("group_id") or None) if is_grouped else None
            coordinates = _coordinates(element, where, problems)
            yield Shape(element.get("label"), coordinates, attributes, group, element.line, where)


def _coordinates(shape: Element, where: str, problems: Problems) -> Sequence[float]:
    def read(*keys: str) -> list[float]:
        return [number(shape.get(key), where, key) for key in keys]

    if shape.tag == "polygon":
        written = shape.get("points")
        points = [point.split(",") for point in written.strip(";").split(";")]
        if any(len(point) != 2 for point in points):
            raise UserError(f"{where}: points must be x,y;x,y;..., got {written[:40]!r}")
        return [number(text, where, "a coordinate") for point in points for text in point]
    if shape.tag == "mask":
        left, top, width, height = read("left", "top", "width", "height")
        return left, top, left + width, top + height
    radians = math.radians(*read("rotation")) if shape.get("rotation") else 0
    if shape.tag == "ellipse":
        x, y, rx, ry = read("cx", "cy", "rx", "ry")
        cos, sin = math.cos(radians), math.sin(radians)
        width, height = 2 * math.hypot(rx * cos, ry * sin), 2 * math.hypot(rx * sin, ry * cos)
        return around_centre(x, y, width, height)
    x1, y1, x2, y2 = read("xtl", "ytl", "xbr", "ybr")
    corners = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
    if not radians:
        return corners
    problems.add(ROTATED, [where])
    return around_rotated(corners, radians)
