"""Reads Pascal VOC's format, which has one XML file for each image."""

import math
import os
import re
from pathlib import Path
from typing import Unpack

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options, fields_to_read
from chainer_det.data.annotations import AnnotationList, Annotations
from chainer_det.data.formats.parsing.finding_files import (
    ImageFolder,
    child,
    files_under,
    fold,
    path_parts,
    read_lines,
    require_folder,
    without_image_suffix,
)
from chainer_det.data.formats.parsing.geometry import (
    ANGLE_IGNORED,
    ROTATED,
    SCORED,
    XYXY,
    around_centre,
    around_points,
    around_rotated,
    turned_box,
)
from chainer_det.data.formats.parsing.numbers import (
    CROWD_NAMES,
    DIFFICULT_NAMES,
    flag,
    image_side,
    number,
    optional_number,
    plain_name,
)
from chainer_det.data.formats.parsing.xml_tree import Element, read_xml
from chainer_det.data.masks.label_images import VOC_FOLDER
from chainer_det.data.masks.object_images import OBJECT_FOLDER, with_object_masks
from chainer_det.data.names import Placeholders
from chainer_det.data.scan_cache import remembered
from chainer_det.data.validation.cleaning import SIZE_ZERO
from chainer_det.data.validation.problems import ErrorList, Problems, advising_encoding, setting
from chainer_det.errors import UserError, suggest
from chainer_det.runtime.progress import progress

_XML_FOLDERS = ("Annotations", "Annotation", "xml", "xmls", "labels")
IMAGE_FOLDERS = ("JPEGImages", "images", "image", "imgs", "img")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class VOC(AnnotatedImages):
    """Pascal VOC XML files with any class names, in the standard layout or in plain folders.

    `split` names a list in `ImageSets/Main` or in `root`, or a folder in `root`. Without it,
    every XML file is used. Coordinates count from 1, so 1 is subtracted.
    """

    def __init__(
        self,
        root: InputPath,
        split: str | None = None,
        images: InputPath | None = None,
        encoding: str | None = None,
        placeholders: Placeholders = "drop",
        **options: Unpack[Options],
    ) -> None:
        root, split_list = _root_and_list(root, split)
        if options.get("masks") is True:
            options["masks"] = child(root, VOC_FOLDER) or root / VOC_FOLDER
        xml_folder, names = _find_xml_files(root)
        image_folder = ImageFolder(
            require_folder(images) if images else _find_image_folder(root, xml_folder)
        )
        if not names:
            raise UserError(f"{xml_folder}: holds no XML file")

        fields = sorted(fields_to_read(options))
        annotations = remembered(
            ("VOC", xml_folder, image_folder.folder, split_list),
            [*(f"{xml_folder}/{name}" for name in names), *filter(None, [split_list])],
            (encoding, image_folder.files, fields),
            lambda: _read_all(xml_folder, names, split_list, image_folder, encoding, fields),
        )
        if objects := child(root, OBJECT_FOLDER):
            annotations = with_object_masks(annotations, objects)
        if placeholders == "drop":
            annotations = annotations.without_placeholders()
        super().__init__(annotations, **options)


def xml_files(root: str, split: str | None, encoding: str | None) -> list[str]:
    """Returns the files that `VOC` reads with these arguments."""
    folder, split_list = _root_and_list(root, split)
    folder, names = _find_xml_files(folder)
    return [
        f"{folder}/{n}" for n in (_listed(split_list, names, encoding) if split_list else names)
    ]


def _root_and_list(root: str | Path, split: str | None) -> tuple[Path, Path | None]:
    root = require_folder(root)
    found = None if split is None else _find_split(root, split)
    return (found, None) if found and found.is_dir() else (root, found)


def _read_all(
    xml_folder: Path,
    names: list[str],
    split_list: Path | None,
    image_folder: ImageFolder,
    encoding: str | None,
    fields: list[str],
) -> Annotations:
    gathered, errors = AnnotationList(fields=fields), ErrorList()
    described: dict[str, Path] = {}
    for name in progress(_listed(split_list, names, encoding) if split_list else names, "Reading"):
        with errors.collecting():
            path = xml_folder / name
            tree = _read_annotation(path, encoding)
            file = _find_image(image_folder, name[:-4], tree)
            if described.setdefault(file, path) != path:
                raise UserError(f"{path}: describes {file}, and so does {described[file]}")
            size = _size(path, tree, gathered.problems)
            _add_objects(gathered, gathered.add_image(file, name[:-4], path, size), path, tree)
    errors.raise_any()
    if not split_list:
        gathered.report_unlabelled(image_folder, "an XML file")
    annotations = gathered.finish()
    annotations.first_pixel, annotations.corners_written = 1, True
    return annotations


def _find_xml_files(root: Path) -> tuple[Path, list[str]]:
    """Returns the first usual folder with XML files, and those. `labels` may hold other files."""
    for folder in filter(None, (child(root, name) for name in _XML_FOLDERS)):
        if names := files_under(folder, (".xml",)):
            return folder, names
    return root, files_under(root, (".xml",))


def _find_image_folder(root: Path, xml_folder: Path) -> Path:
    named = child(root, *IMAGE_FOLDERS)
    if named is None and xml_folder == root and fold(root.name) in map(fold, _XML_FOLDERS):
        named = child(root.parent, *IMAGE_FOLDERS)
    return named or root


def _find_split(root: Path, split: str) -> Path:
    sets = child(root, "ImageSets")
    folders = [folder for folder in (sets and child(sets, "Main"), sets, root) if folder]
    for folder in folders:
        found = child(folder, f"{split}.txt", f"{split}_list.txt", split)
        if found or (folder / split).is_file():
            return found or folder / split
    lists = [file.stem for folder in folders for file in sorted(folder.glob("*.txt"))]
    parts = [part.name for part in sorted(root.iterdir()) if part.is_dir()]
    known = lists or [name for name in parts if not child(root, *_XML_FOLDERS)]
    hint = suggest(split, known) or f"; to use every XML file, set {setting('split', 'null')}"
    raise UserError(f"{root} has no split {split!r} (ImageSets/Main/{split}.txt){hint}")


@advising_encoding()
def _listed(split_list: Path, names: list[str], encoding: str | None) -> list[str]:
    """Returns the XML files that a list names by id, by path, or with VOC's 1 and -1."""
    exact = {name[:-4]: name for name in names}
    folded = {fold(id): name for id, name in exact.items()}
    chosen: dict[str, None] = {}
    errors = ErrorList()
    for line, text in read_lines(split_list, encoding):
        marked = re.fullmatch(r"(.+?)\s+(-1|0|1)", text)
        spellings = [text, text.split()[-1], *([marked[1]] if marked else [])]
        for position, spelling in enumerate(spellings):
            parts = path_parts(without_image_suffix(re.sub(r"(?i)\.xml$", "", spelling)))
            endings = ("/".join(parts[start:]) for start in range(len(parts)))
            name = next(
                filter(None, (exact.get(id) or folded.get(fold(id)) for id in endings)), None
            )
            if name and not (marked and position == 1):
                chosen[name] = None
                break
        else:
            if not text.startswith("#"):
                errors.messages.append(f"{split_list}:{line}: there is no XML file for {text!r}")
    errors.raise_any()
    if not chosen:
        raise UserError(f"{split_list}: lists no image")
    return list(chosen)


@advising_encoding()
def _read_annotation(path: Path, encoding: str | None) -> Element:
    tree = read_xml(path, encoding)
    if tree.tag != "annotation":
        raise UserError(f"{path}:{tree.line}: starts with <{tree.tag}>, not VOC's <annotation>")
    for element in tree.children:
        if element.tag != "object" and (element.first("bndbox") or element.first("object")):
            raise UserError(f"{path}:{element.line}: a box belongs in <annotation><object>")
    return tree


def _find_image(folder: ImageFolder, id: str, tree: Element) -> str:
    """Looks for the XML file's own name first, since `<filename>` goes stale after a renaming."""
    written = tree.text_of("filename")
    same_stem = fold(without_image_suffix(written)) == fold(os.path.basename(id))
    # Only the suffix is taken from it, since its letter case may be another image's.
    own = id + written[len(without_image_suffix(written)) :] if same_stem else id
    return (
        folder.find(own)
        or (written and folder.find(written))
        or folder.resolve(own if own != id else f"{id}.jpg")
    )


def _size(path: Path, tree: Element, problems: Problems) -> tuple[int, int]:
    size = tree.first("size")
    if size is None:
        return 0, 0
    where = f"{path}:{size.line}"
    height, width = (image_side(size.text_of(t), where, f"<{t}>") for t in ("height", "width"))
    if size.children and not (height and width):
        problems.add(SIZE_ZERO, [where])
    return height, width


def _add_objects(gathered: AnnotationList, image: int, path: Path, tree: Element) -> None:
    problems = gathered.problems
    for element in tree.all("object"):
        where, name = f"{path}:{element.line}", element.text_of("name")
        boxes = element.all("bndbox") or element.all("robndbox") or element.all("polygon")
        if not name or not boxes:
            raise UserError(f"{where}: the <object> has no <{'bndbox' if name else 'name'}>")
        attributes = _cvat_attributes(element)
        fields = [*((plain_name(c.tag), c.text) for c in element.children), *attributes.items()]
        difficult, crowd = (
            any(flag(text, where, f"<{key}>") for key, text in fields if key in names)
            for names in (DIFFICULT_NAMES, CROWD_NAMES)
        )
        if any(0 < optional_number(t) < 1 for key, t in fields if key in ("confidence", "score")):
            problems.add(SCORED, [where])
        degrees = optional_number(attributes.get("rotation"))
        for box in boxes:
            corners, radians = _corners(box, f"{path}:{box.line}")
            # Only `predict` writes this tag. Without it the maxima lose 1 too, as in ChainerCV.
            if tree.text_of("maxima") == "inclusive":
                corners = (corners[0], corners[1], corners[2] + 1, corners[3] + 1)
            radians += math.radians(degrees)
            is_unclear = (
                not radians and box.tag == "bndbox" and _has_angle(element, box, attributes)
            )
            if is_unclear:
                problems.add(ANGLE_IGNORED, [where])
            elif radians and "corners" not in gathered.fields.wanted:
                problems.add(ROTATED, [where])
            upright = around_rotated(corners, radians) if radians else corners
            row = gathered.add_box(image, upright, name, box.line, difficult, crowd)
            # Roboflow writes a <polygon> beside the <bndbox>.
            drawn = element.first("polygon") if box.tag == "bndbox" and len(boxes) == 1 else None
            if _point_numbers(drawn or box):
                is_wanted = "outlines" in gathered.fields.wanted
                gathered.fields.add_outline(
                    row, [_points(drawn or box, where) if is_wanted else []]
                )
            elif not is_unclear and (radians or "corners" in gathered.fields.wanted):
                gathered.fields.add_corners(row, turned_box(corners, radians), bool(radians))


def _cvat_attributes(element: Element) -> dict[str, str]:
    entries = (entry for group in element.all("attributes") for entry in group.all("attribute"))
    return {plain_name(entry.text_of("name")): entry.text_of("value") for entry in entries}


def _has_angle(element: Element, box: Element, attributes: dict[str, str]) -> bool:
    tags = ("angle", "rotation", "theta")
    texts = [text for t in tags for text in (element.text_of(t), box.text_of(t), attributes.get(t))]
    return any(map(optional_number, texts))


def _corners(box: Element, where: str) -> tuple[XYXY, float]:
    """Returns the box before it is turned, and its angle in radians."""

    def read(tag: str) -> float:
        return number(box.text_of(tag), where, f"<{tag}>")

    if box.tag == "robndbox":  # roLabelImg's.
        return around_centre(*map(read, ("cx", "cy", "w", "h"))), read("angle")
    if not box.first("xmin") and _point_numbers(box):
        return around_points(_points(box, where)), 0
    left, top, right, bottom = map(read, _CORNERS)
    return (left, top, right, bottom), 0


def _point_numbers(shape: Element) -> list[str]:
    """Returns the numbers of the tags <x1>, <x2> and so on, if there are enough for a polygon."""
    found = [
        tag[1:] for child in shape.children if (tag := child.tag)[1:].isdecimal() and tag[0] == "x"
    ]
    return found if len(found) > 2 else []


def _points(shape: Element, where: str) -> list[float]:
    tags = (axis + point for point in _point_numbers(shape) for axis in "xy")
    return [number(shape.text_of(tag), where, f"<{tag}>") for tag in tags]
