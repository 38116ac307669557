"""Reads the box and the flags of a COCO annotation, as different tools write them."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import hotcoco
import msgspec
import numpy as np

from chainer_det.data.formats.parsing.geometry import (
    ANGLE_IGNORED,
    SCORED,
    XYXY,
    around_points,
    around_rotated,
    turned_box,
)
from chainer_det.data.formats.parsing.numbers import (
    CROWD_NAMES,
    DIFFICULT_NAMES,
    flag,
    number_list,
    optional_number,
    plain_name,
)
from chainer_det.data.validation.problems import Problems, setting
from chainer_det.errors import UserError
from chainer_det.structures.boxes import Array
from chainer_det.structures.run_lengths import RunLengths

Id = int | str

_NULL = msgspec.Raw(b"null")
_MARKS = operator.attrgetter(
    "iscrowd", "is_crowd", "ignore", "difficult", "attributes", "rotation", "angle", "score"
)
_XYXY, _XYWH = 0, 1  # Detectron2's values of `bbox_mode`.


_CocoShape = list[list[float] | float] | RunLengths | None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id | None
    category_id: Id | None = None
    bbox: tuple[float | None, ...] | str | None = None
    # Polygons are most of a file, so they are parsed only where there is no box.
    segmentation: msgspec.Raw = _NULL
    keypoints: msgspec.Raw = _NULL
    area: object = None
    iscrowd: object = None
    is_crowd: object = None
    ignore: object = None
    difficult: object = None
    attributes: object = None
    bbox_mode: object = None
    rotation: object = None
    angle: object = None
    score: object = None


class Box(NamedTuple):
    corners: XYXY
    area: float  # NaN if the file gives none.
    difficult: bool
    crowd: bool
    turned: list[float] | None  # Its four corners, if the file gives a rotation.
    degrees: float


def read_box(entry: Annotation, is_xyxy: bool | None, where: str, problems: Problems) -> Box | None:
    """Returns None if the entry has no geometry. `is_xyxy` is None unless the config says."""
    corners = _written_corners(entry, is_xyxy, where)
    if corners is None:
        corners = _around_segmentation(entry.segmentation, where)
        if corners is None:
            return None
        problems.add("boxes taken from their segmentation, as `bbox` is empty", [where])
    difficult = any(_is_set(getattr(entry, key), where, key) for key in ("ignore", "difficult"))
    crowd = any(_is_set(getattr(entry, key), where, key) for key in ("iscrowd", "is_crowd"))
    has_angle = optional_number(entry.rotation) or optional_number(entry.angle)
    turned, degrees = None, 0.0
    for key, value in entry.attributes.items() if isinstance(entry.attributes, dict) else ():
        name = plain_name(key)
        if name == "rotation":  # CVAT's.
            degrees = optional_number(value)
            turned = turned_box(corners, math.radians(degrees))
            corners = around_rotated(corners, math.radians(degrees)) if degrees else corners
        elif name == "angle":
            has_angle = has_angle or optional_number(value)
        elif name in DIFFICULT_NAMES:
            difficult = difficult or _is_set(value, where, key)
        elif name in CROWD_NAMES:
            crowd = crowd or _is_set(value, where, key)
    if has_angle:
        problems.add(ANGLE_IGNORED, [where])
    if 0 < optional_number(entry.score) < 1:
        problems.add(SCORED, [where])
    return Box(corners, optional_number(entry.area) or math.nan, difficult, crowd, turned, degrees)


def may_be_brush_mask(entry: Annotation) -> bool:
    """Returns whether it has run lengths and only `iscrowd` marks it, as CVAT writes any mask."""
    attributes = entry.attributes.items() if isinstance(entry.attributes, dict) else ()
    marks = [entry.is_crowd, *(v for key, v in attributes if plain_name(key) in CROWD_NAMES)]
    has_runs = memoryview(entry.segmentation)[:1] == b"{"
    return has_runs and not any(_is_set(mark, "", "is_crowd") for mark in marks)


def column(entries: Sequence[object], name: str) -> list[Any]:
    return list(map(operator.attrgetter(name), entries))


def numbers_in(entries: Sequence[object], name: str) -> Array:
    """Returns the `optional_number` of each entry's value."""
    values = column(entries, name)
    try:
        numbers = np.fromiter(values, float, len(values))
    except (TypeError, ValueError, OverflowError):
        return np.fromiter(map(optional_number, values), float, len(values))
    return np.where(abs(numbers) < 1e300, numbers, 0)


def plain_boxes(entries: list[Annotation]) -> tuple[Array, Array]:
    """Returns which entries are plain, and the corners and area of each as `read_box` gives them.

    A plain entry has its ids and four numbers, and nothing that changes what they mean. Nearly all
    are, and a file may have millions, so no Python code runs for a single one.
    """
    is_plain, boxes = ~np.fromiter(map(any, map(_MARKS, entries)), bool), column(entries, "bbox")
    is_plain &= np.fromiter(map(isinstance, boxes, itertools.repeat(tuple)), bool)
    is_plain &= np.fromiter(map(operator.length_hint, boxes), int) == 4
    for name, wanted in (("bbox_mode", True), ("image_id", False), ("category_id", False)):
        if (values := column(entries, name)).count(None) != wanted * len(entries):
            is_plain &= np.array([value is None for value in values]) == wanted
    numbers = itertools.chain.from_iterable(itertools.compress(boxes, is_plain.tolist()))
    corners = np.zeros((len(entries), 4))
    corners[is_plain] = np.fromiter(numbers, float, 4 * is_plain.sum()).reshape(-1, 4)
    corners[:, 2:] += corners[:, :2]
    area = numbers_in(entries, "area")
    area[area == 0] = np.nan
    return is_plain & ~np.isnan(corners).any(axis=1), np.column_stack([corners, area])


def _is_set(value: object, where: str, what: str) -> bool:
    return flag(value, where, what) if isinstance(value, str) else bool(value)


def _written_corners(entry: Annotation, is_xyxy: bool | None, where: str) -> XYXY | None:
    written = entry.bbox or ()
    values = number_list(written, where, "bbox") if isinstance(written, str) else written
    numbers = [value for value in values if value is not None]
    if not values or len(numbers) < len(values):
        return None
    if len(numbers) != 4:
        hint = (
            "; a rotated box is read only from `attributes.rotation`" if len(numbers) == 5 else ""
        )
        raise UserError(f"{where}.bbox: expected 4 numbers, got {len(numbers)}{hint}")
    if is_xyxy is None and entry.bbox_mode is not None:
        if entry.bbox_mode not in (_XYXY, _XYWH):
            raise UserError(
                f"{where}: bbox_mode {entry.bbox_mode!r} is not understood; "
                f"for two corners set {setting('box_format', 'xyxy')} and for a corner, width "
                f"and height in pixels {setting('box_format', 'xywh')}"
            )
        is_xyxy = entry.bbox_mode == _XYXY
    x, y, a, b = numbers
    return (x, y, a, b) if is_xyxy else (x, y, x + a, y + b)


def _around_segmentation(raw: msgspec.Raw, where: str) -> XYXY | None:
    try:
        shape = msgspec.json.decode(raw, type=_CocoShape)
        if isinstance(shape, RunLengths):
            mask = {"size": list(shape.size), "counts": shape.counts}
            x, y, width, height = map(float, hotcoco.mask.toBbox(mask))
            return x, y, x + width, y + height
    except (ValueError, TypeError, OverflowError) as error:
        raise UserError(f"{where}: has no bbox, and its segmentation is faulty: {error}") from error
    points = [v for part in shape or () for v in (part if isinstance(part, list) else [part])]
    return around_points(points) if len(points) >= 4 else None
