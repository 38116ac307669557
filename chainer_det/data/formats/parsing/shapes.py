"""Turns the shapes that people draw in labelling tools into objects."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from chainer_det.data.annotations import AnnotationList
from chainer_det.data.fields import Keypoint
from chainer_det.data.formats.parsing.geometry import around_points
from chainer_det.data.formats.parsing.numbers import CROWD_NAMES, DIFFICULT_NAMES, flag, plain_name
from chainer_det.data.names import tidy
from chainer_det.errors import UserError
from chainer_det.structures.run_lengths import RunLengths

Group = int | str
Outline = list[float] | RunLengths  # A mask gets an empty list, unless outlines are wanted.


class Shape(NamedTuple):
    """One drawn shape. Its points are listed as x1, y1, x2, y2 and so on."""

    label: str
    coordinates: Sequence[float]  # The points that the box must enclose.
    attributes: Mapping[str, str]
    line: int
    where: str
    group: Group | None = None  # An object gets the keypoints of its group.
    is_part: bool = False  # Parts with one label and group are pieces of one object.
    outline: Outline | None = None
    corners: Sequence[float] | None = None
    is_turned: bool = False
    keypoints: Mapping[str, Keypoint] = {}


def add_shapes(gathered: AnnotationList, image: int, shapes: Iterable[Shape]) -> None:
    """Adds a box for each shape, or for each group of parts, with its flags and fields."""
    objects: dict[object, list[Shape]] = {}
    for position, shape in enumerate(shapes):
        if not tidy(shape.label):
            raise UserError(f"{shape.where}: the shape has no label")
        if not all(map(math.isfinite, shape.coordinates)):
            raise UserError(f"{shape.where}: a coordinate is not a finite number")
        key = (shape.label, shape.group) if shape.is_part and shape.group is not None else position
        objects.setdefault(key, []).append(shape)
    for parts in objects.values():
        first = parts[0]
        if len(parts) > 1:
            gathered.problems.add("groups of shapes joined into one box", [first.where])
        difficult, crowd = (
            any(
                flag(text, part.where, name)
                for part in parts
                for name, text in part.attributes.items()
                if plain_name(name) in names
            )
            for names in (DIFFICULT_NAMES, CROWD_NAMES)
        )
        box = around_points([value for part in parts for value in part.coordinates])
        row = gathered.add_box(image, box, first.label, first.line, difficult, crowd)
        if first.outline is not None:
            gathered.fields.add_outline(row, [part.outline or [] for part in parts])
        if first.corners:
            gathered.fields.add_corners(row, first.corners, first.is_turned)
        gathered.fields.add_keypoints(row, first.keypoints)


def owner_of(group: Group | None, shapes: Sequence[Shape]) -> int | None:
    """Returns the position of the first shape of the group's object, if it has exactly one."""
    found = [i for i, shape in enumerate(shapes) if group is not None and shape.group == group]
    objects = {shapes[i].label if shapes[i].is_part else i for i in found}
    return found[0] if len(objects) == 1 else None
