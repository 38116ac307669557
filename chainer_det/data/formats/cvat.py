"""Reads "CVAT for images", which has one XML file for all images."""

import math
from pathlib import Path
from typing import Unpack

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options, fields_to_read
from chainer_det.data.annotations import AnnotationList
from chainer_det.data.fields import Keypoint
from chainer_det.data.formats.parsing.finding_files import ImageFolder, child, require_folder
from chainer_det.data.formats.parsing.geometry import (
    ROTATED,
    around_centre,
    around_points,
    around_rotated,
    ellipse,
    turned_box,
)
from chainer_det.data.formats.parsing.numbers import image_side, number
from chainer_det.data.formats.parsing.shapes import Shape, add_shapes, owner_of
from chainer_det.data.formats.parsing.xml_tree import Element, read_xml
from chainer_det.data.names import Placeholders
from chainer_det.data.validation.problems import ErrorList, Problems, advising_encoding
from chainer_det.errors import UserError, suggest
from chainer_det.runtime.progress import progress
from chainer_det.structures.boxes import Pair, Size
from chainer_det.structures.keypoints import HIDDEN, UNLABELLED, VISIBLE
from chainer_det.structures.run_lengths import Patch, RunLengths

MAX_MEGABYTES = 500
_SKELETON_MARGIN = 0.05  # Of the longer side, around the points of a skeleton without a box.


class CVAT(AnnotatedImages):
    """The XML file of "CVAT for images". Boxes, polygons, ellipses and masks are objects.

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
        gathered, errors = AnnotationList(fields=fields_to_read(options)), ErrorList()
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
                add_shapes(gathered, image, _shapes(element, path, gathered))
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


def _shapes(image: Element, path: Path, gathered: AnnotationList) -> list[Shape]:
    shapes, kinds = list[Shape](), ["box", "polygon", "ellipse", "mask"]
    if "keypoints" in gathered.fields.wanted:
        kinds.append("skeleton")
    # Skeletons come last, so that each finds the object of its group.
    for element in sorted(image.children, key=lambda element: element.tag == "skeleton"):
        where = f"{path}:{element.line}"
        if element.tag == "skeleton":
            gathered.fields.available.add("keypoints")
        if element.tag not in kinds:
            gathered.problems.add(f"shapes of the type {element.tag} left out", [where])
        elif element.get("outside") != "1":  # A track's object that has left the picture.
            attributes = {entry.get("name"): entry.text for entry in element.all("attribute")}
            group = element.get("group_id") if element.get("group_id") not in ("", "0") else None
            shape = Shape(element.get("label"), (), attributes, element.line, where, group)
            if element.tag == "skeleton":
                _add_skeleton(shapes, shape, element, gathered.problems)
            else:
                shapes.append(_with_geometry(shape, element, gathered))
    return shapes


def _with_geometry(shape: Shape, element: Element, gathered: AnnotationList) -> Shape:
    def read(*keys: str) -> list[float]:
        return [number(element.get(key), shape.where, key) for key in keys]

    if element.tag == "polygon":
        points = _points(element, shape.where)
        return shape._replace(coordinates=points, outline=points, is_part=True)
    if element.tag == "mask":
        left, top, width, height = read("left", "top", "width", "height")
        corner, size = (int(top), int(left)), (int(height), int(width))
        is_wanted = "outlines" in gathered.fields.wanted
        return shape._replace(
            coordinates=(left, top, left + width, top + height),
            outline=_run_lengths(element.get("rle"), corner, size, shape.where)
            if is_wanted
            else [],
            is_part=True,
        )
    radians = math.radians(*read("rotation")) if element.get("rotation") else 0
    if element.tag == "ellipse":
        x, y, rx, ry = read("cx", "cy", "rx", "ry")
        cos, sin = math.cos(radians), math.sin(radians)
        width, height = 2 * math.hypot(rx * cos, ry * sin), 2 * math.hypot(rx * sin, ry * cos)
        return shape._replace(
            coordinates=around_centre(x, y, width, height),
            outline=ellipse(x, y, rx, ry, radians),
            corners=turned_box(around_centre(x, y, 2 * rx, 2 * ry), radians),
        )
    box = around_points(read("xtl", "ytl", "xbr", "ybr"))
    if radians and "corners" not in gathered.fields.wanted:
        gathered.problems.add(ROTATED, [shape.where])
    return shape._replace(
        coordinates=around_rotated(box, radians) if radians else box,
        corners=turned_box(box, radians),
        is_turned=bool(radians),
    )


def _points(element: Element, where: str) -> list[float]:
    written = element.get("points")
    points = [point.split(",") for point in written.strip(";").split(";")]
    if any(len(point) != 2 for point in points):
        raise UserError(f"{where}: points must be x,y;x,y;..., got {written[:40]!r}")
    return [number(text, where, "a coordinate") for point in points for text in point]


def _run_lengths(text: str, corner: Pair, size: Size, where: str) -> RunLengths:
    """Converts CVAT's run lengths, which go row by row, to COCO's, which go by column."""
    try:
        turned = Patch.of(RunLengths((size[1], size[0]), list(map(int, text.split(",")))))
    except (ValueError, OverflowError) as error:
        raise UserError(f"{where}: `rle` does not fit the mask's width and height") from error
    return Patch(corner[0] + turned.left, corner[1] + turned.top, turned.pixels.T).run_lengths()


def _add_skeleton(shapes: list[Shape], shape: Shape, element: Element, problems: Problems) -> None:
    """Gives the points to the object of their group, or else makes them an object of their own."""
    points: dict[str, Keypoint] = {}
    for point in element.all("points"):
        x, y, *_ = _points(point, shape.where)
        visibility = HIDDEN if point.get("occluded") == "1" else VISIBLE
        points[point.get("label")] = x, y, UNLABELLED if point.get("outside") == "1" else visibility
    labelled = [value for x, y, visibility in points.values() if visibility for value in (x, y)]
    owner = owner_of(shape.group, shapes)
    if owner is not None and not shapes[owner].keypoints:
        shapes[owner] = shapes[owner]._replace(keypoints=points)
    elif labelled:
        left, top, right, bottom = around_points(labelled)
        margin = max(_SKELETON_MARGIN * max(right - left, bottom - top), 1)
        box = left - margin, top - margin, right + margin, bottom + margin
        shapes.append(shape._replace(coordinates=box, keypoints=points))
    else:
        problems.add("skeletons left out, as all their points are outside", [shape.where])
