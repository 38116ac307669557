"""Reads COCO's format, which has one JSON file for all images."""

import contextlib
import gc
import itertools
import operator
import os
import re
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Unpack, cast

import msgspec
import numpy as np

from chainer_det.config.kinds import InputPath
from chainer_det.data.annotated import AnnotatedImages, Options, fields_to_read
from chainer_det.data.annotations import Annotations
from chainer_det.data.fields import FieldList
from chainer_det.data.formats.coco_boxes import (
    Annotation,
    Id,
    column,
    may_be_brush_mask,
    numbers_in,
    plain_boxes,
    read_box,
)
from chainer_det.data.formats.parsing.finding_files import ImageFolder, require_folder
from chainer_det.data.formats.parsing.geometry import ROTATED
from chainer_det.data.formats.parsing.json_file import parse_json
from chainer_det.data.names import Placeholders, tidy
from chainer_det.data.validation.cleaning import EMPTY, SIZE_ZERO
from chainer_det.data.validation.problems import ErrorList, Problems, advising_encoding, setting
from chainer_det.errors import UserError
from chainer_det.structures.keypoints import HIDDEN, UNLABELLED, VISIBLE

BoxFormat = Literal["xywh", "xyxy"]
CrowdMasks = Literal["auto", "crowds", "objects"]

_CHUNK = 1000  # Annotations. So few stay in the processor's cache from one pass to the next.
_NONZERO = re.compile(rb"[1-9]")
_CVAT_LICENCES = [{"name": "", "id": 0, "url": ""}]


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    coco_url: object = None  # LVIS names its images only here.
    height: float | str | None = None
    width: float | str | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int | float
    supercategory: object = None
    keypoints: object = None  # Their names.


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category] | None = None
    annotations: list[Annotation] | None = None
    licenses: object = None


class _Contents(msgspec.Struct):
    images: list[_Image]
    annotations: list[msgspec.Raw] | None = None


class COCO(AnnotatedImages):
    """A COCO JSON file. `images` is the folder that its file names start from: by default its own.

    Records keep the file's image ids, and `category_ids` its category ids.
    `crowd_masks` says what run lengths with `iscrowd` are. `auto` takes CVAT's for objects.
    """

    def __init__(
        self,
        annotations: InputPath,
        images: InputPath | None = None,
        box_format: BoxFormat | None = None,
        encoding: str | None = None,
        crowd_masks: CrowdMasks = "auto",
        placeholders: Placeholders = "drop",
        **options: Unpack[Options],
    ) -> None:
        path = Path(annotations).expanduser().absolute()
        folder = ImageFolder(require_folder(images or path.parent))
        with advising_encoding(), _without_garbage_collection():
            file = parse_json(path, encoding, _File, "COCO detection annotations")
            fields = FieldList(fields_to_read(options))
            table = _to_annotations(file, path, folder, box_format, fields)
            _settle_crowd_masks(table, file, path, crowd_masks)
            if placeholders == "drop":
                table = table.without_placeholders(_project_row(file, table))
            del file  # The checks below then reuse its memory.
        super().__init__(table, **options)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector would go through millions of new objects again and again, and find no cycle."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def labelled_names(path: Path, encoding: str | None) -> list[str]:
    """Returns the file names of the images. A file without annotations only lists images."""
    file = parse_json(path, encoding, _Contents, "COCO detection annotations")
    return [_file_name(image, path) for image in file.images] if file.annotations else []


def _settle_crowd_masks(table: Annotations, file: _File, path: Path, meaning: CrowdMasks) -> None:
    """Decides whether run lengths that are marked `iscrowd` are crowds or ordinary objects."""
    entries = file.annotations or []
    masks = table.crowd.copy()
    masks[masks] = [may_be_brush_mask(entries[line]) for line in table.line[masks].tolist()]
    if meaning == "crowds" or not masks.any():
        return
    attributes = entries[table.line[masks][0]].attributes
    is_from_cvat = (
        file.licenses == _CVAT_LICENCES
        or path.name == "instances_default.json"
        or (isinstance(attributes, dict) and "occluded" in attributes)
    )
    if meaning == "objects" or is_from_cvat or masks.all():
        table.crowd = table.crowd & ~masks
        if meaning == "auto":
            table.report("masks marked `iscrowd` read as objects (see `crowd_masks`)", masks)
    elif masks.mean() > 0.25 and masks.sum() >= 10:  # COCO itself has 1% of crowds.
        raise UserError(
            f"{path}: {masks.sum()} of {len(masks)} annotations are masks marked `iscrowd`, as "
            "CVAT marks all that are drawn with a brush.\n"
            f"If each is one object, set {setting('crowd_masks', 'objects')}\n"
            f"If they are crowds, which are not trained on, set {setting('crowd_masks', 'crowds')}"
        )


def _project_row(file: _File, table: Annotations) -> list[int]:
    """Finds Roboflow's category for the project in the files where `_real_categories` cannot."""
    listed = file.categories or []
    if len(listed) < 2 or table.category_ids != [category.id for category in listed]:
        return []
    without_parent = [i for i, category in enumerate(listed) if category.supercategory == "none"]
    return without_parent if without_parent == [0] else []


def _to_annotations(
    file: _File, path: Path, folder: ImageFolder, box_format: BoxFormat | None, fields: FieldList
) -> Annotations:
    images, problems = file.images, Problems()
    if file.annotations is None:
        problems.add("files without `annotations`, whose images are taken as empty", [str(path)])
    elif file.annotations and file.categories is None:
        raise UserError(f"{path}: has annotations, but is missing required field `categories`")
    entries, listed = file.annotations or [], file.categories or []
    line, values = _read_boxes(entries, path, box_format, problems, fields)
    kept = entries if len(line) == len(entries) else [entries[i] for i in line.tolist()]
    image = _positions(path, "image", [i.id for i in images], column(kept, "image_id"), line)
    label = _positions(path, "category", [c.id for c in listed], column(kept, "category_id"), line)

    real = _real_categories(listed, label)
    categories = [category for category, keep in zip(listed, real) if keep]
    for category in categories:
        if not tidy(str(category.name)):
            raise UserError(f"{path}: the category {category.id!r} has an empty name")
    sizes = np.column_stack([numbers_in(images, "height"), numbers_in(images, "width")])
    zero = [f"{path}: images[{n}]" for n, i in enumerate(images) if 0 in (i.height, i.width)]
    problems.add(SIZE_ZERO, zero, len(zero))
    table = Annotations(
        files=np.array([os.fsencode(folder.resolve(_file_name(i, path))) for i in images], bytes),
        ids=[i.id for i in images],
        sizes=np.rint(sizes).clip(0, 1 << 30).astype(np.int32),
        sources=[str(path)] * len(images),
        image=image,
        bbox=values[:, [1, 0, 3, 2]],
        label=(np.cumsum(real, dtype=np.int32) - 1)[label],
        area=values[:, 4].astype(np.float32),
        difficult=values[:, 5] > 0,
        crowd=values[:, 6] > 0,
        line=line,
        problems=problems,
        label_names=[str(category.name) for category in categories],
        category_ids=[category.id for category in categories],
        line_format="{source}: annotations[{line}]",
        sizes_guessed=box_format is None and column(kept, "bbox_mode").count(None) == len(kept),
        corners_written=box_format == "xyxy",
        other_readings={"sizes": setting("box_format", "xywh")},
    )
    _add_outlines(fields, entries)
    if "keypoints" in fields.wanted:
        fields.name_keypoints(name for category in listed for name in _keypoint_names(category))
        for row, own in zip(line.tolist(), label.tolist()):
            _add_keypoints(fields, row, entries[row], listed[own], f"{path}: annotations[{row}]")
    else:
        # Without names in the categories, only the first entries are looked at.
        some = entries if any(map(_keypoint_names, listed)) else entries[:1000]
        if any(_NONZERO.search(entry.keypoints) for entry in some):
            fields.available.add("keypoints")
    table.fields = {name: rows[line] for name, rows in fields.finish(len(entries)).items()}
    table.available_fields = sorted(fields.available)
    return table


def _add_outlines(fields: FieldList, entries: list[Annotation]) -> None:
    texts = map(operator.attrgetter("segmentation"), entries)
    for line in itertools.compress(itertools.count(), map(_NONZERO.search, texts)):
        fields.add_outline(line, entries[line].segmentation)
        if "outlines" not in fields.wanted:
            return


def _add_keypoints(
    fields: FieldList, line: int, entry: Annotation, category: _Category, where: str
) -> None:
    """Points are matched by name between categories. Those without names get numbers."""
    try:
        values = msgspec.json.decode(entry.keypoints, type=list[float] | None, strict=False) or []
    except ValueError as error:
        raise UserError(f"{where}.keypoints: expected a list of numbers: {error}") from error
    if not values:
        return
    names = _keypoint_names(category) or list(map(str, range(len(values) // 3)))
    if len(values) != 3 * len(set(names)):
        raise UserError(
            f"{where}.keypoints: expected x, y and a visibility for each of the "
            f"{len(set(names))} points of {category.name!r}, but got {len(values)} numbers"
        )
    if not set(values[2::3]) <= {UNLABELLED, HIDDEN, VISIBLE}:
        raise UserError(f"{where}.keypoints: a visibility is not 0, 1 or 2")
    fields.add_keypoints(
        line, dict(zip(names, zip(values[::3], values[1::3], map(int, values[2::3]))))
    )


def _keypoint_names(category: _Category) -> list[str]:
    return list(map(str, category.keypoints)) if isinstance(category.keypoints, list) else []


def _read_boxes(
    entries: list[Annotation],
    path: Path,
    box_format: BoxFormat | None,
    problems: Problems,
    fields: FieldList,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the usable entries' positions, and for each its corners, area and two flags."""
    is_xyxy, errors = box_format == "xyxy" if box_format else None, ErrorList()
    values = np.zeros((len(entries), 7))
    usable = np.zeros(len(entries), bool)
    for start in range(0, len(entries), _CHUNK):
        rows = slice(start, start + _CHUNK)
        usable[rows], values[rows, :5] = plain_boxes(entries[rows])
    usable &= not is_xyxy
    for line in np.flatnonzero(~usable).tolist():
        entry, where = entries[line], f"{path}: annotations[{line}]"
        with errors.collecting():
            box = read_box(entry, is_xyxy, where, problems)
            if box is None:
                problems.add(EMPTY, [where])
            elif entry.image_id is None or entry.category_id is None:
                problems.add("boxes without an image_id or a category_id dropped", [where])
            else:
                values[line] = *box.corners, box.area, box.difficult, box.crowd
                usable[line] = True
                if box.turned:
                    fields.add_corners(line, box.turned, bool(box.degrees))
                if box.degrees and "corners" not in fields.wanted:
                    problems.add(ROTATED, [where])
    errors.raise_any()
    if entries and not usable.any():
        raise UserError(f"{path}: no annotation has a `bbox` and a `category_id`")
    return np.flatnonzero(usable).astype(np.int32), values if usable.all() else values[usable]


def _file_name(image: _Image, path: Path) -> str:
    name = image.file_name or image.coco_url
    if not isinstance(name, str):
        raise UserError(f"{path}: the image {image.id!r} has no `file_name`")
    return name


def _positions(
    path: Path, kind: str, ids: list[Id], wanted: Sequence[Id | None], lines: np.ndarray
) -> np.ndarray:
    """Returns each wanted id's position in `ids`. 7 and "7" are one id, unless both occur."""
    positions: dict[Id | None, int] = {}
    for position, id in enumerate(ids):
        if positions.setdefault(id, position) != position:
            raise UserError(f"{path}: the {kind} id {id!r} is used twice; were two files merged?")
    try:  # With millions of boxes, sorted numbers are much faster than the dictionary.
        known, numbers = (np.array(array("q", cast(list[int], own))) for own in (ids, wanted))
        order = np.argsort(known).astype(np.int32)
        nearest = order[np.searchsorted(known[order], numbers).clip(max=len(ids) - 1)]
        found = np.where(known[nearest] == numbers, nearest, -1)
    except (TypeError, OverflowError, IndexError):
        found = np.array([positions.get(id, -1) for id in wanted], np.int32)
    if (found < 0).any():
        by_text = {str(id): position for id, position in positions.items()}
        for box in np.flatnonzero(found < 0).tolist():
            if str(wanted[box]) not in by_text:
                raise UserError(
                    f"{path}: annotations[{lines[box]}]: no {kind} has the id {wanted[box]!r}"
                )
            found[box] = by_text[str(wanted[box])]
    return found


def _real_categories(categories: list[_Category], label: np.ndarray) -> list[bool]:
    """Marks all but Roboflow's category for the project: the unused parent with the id 0."""
    used = np.bincount(label, minlength=len(categories)) > 0
    return [
        bool(is_used)
        or category.id not in (0, "0")
        or not any(
            other.supercategory == category.name for other in categories if other is not category
        )
        for category, is_used in zip(categories, used)
    ]
